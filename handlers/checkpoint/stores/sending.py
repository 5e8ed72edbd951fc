"""One rank reads a checkpoint file for all, since the others may not be able to see its folder.

Every rank runs the same ``torch.load``, and so asks for the same blocks in the same order. Each block is
broadcast when it is asked for, and goes straight into the tensors. No rank holds the file's bytes.
"""

import io
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from typing import IO, Any

from ....common.streams import RangeStream
from ....common.urls import redacted
from ....distributed.exchange.broadcast import broadcast
from ....distributed.exchange.channel import Channel
from . import zip_format
from .base import Contents
from .folders import Folder

_BLOCK_BYTES = 1 << 23


def read_on_all_ranks(folder: Folder, name: str, channel: Channel, writer: int, tag: str) -> Contents:
    """Raises FileNotFoundError on all ranks if the file is gone."""
    if channel.size == 1:
        return zip_format.read(folder, name)
    place, file = redacted(folder.locate(name)), None

    def from_writer(what: str, read: Callable[[IO[bytes]], Any]) -> Any:
        value = None
        # An object can vanish while it is open.
        with suppress(FileNotFoundError):
            value = None if file is None else read(file)
        if (value := broadcast(channel, f"{tag}, reading {what}", value, writer)) is None:
            raise FileNotFoundError(f"{place} was removed before it could be loaded")
        return value

    # Readers go back and forth between a zip file's directory and its members.
    @lru_cache(maxsize=2)
    def block(index: int) -> memoryview:
        return memoryview(from_writer(f"block {index} of {name!a}", partial(_read_block, index)))

    def fetch(start: int, count: int) -> memoryview:
        index, offset = divmod(start, _BLOCK_BYTES)
        return block(index)[offset : offset + count]

    with channel.guard(tag), ExitStack() as stack:
        if channel.rank == writer:
            with suppress(FileNotFoundError):
                file = stack.enter_context(folder.open(name))
        size = from_writer(ascii(name), lambda file: file.seek(0, io.SEEK_END))
        with RangeStream(size, fetch) as stream:
            return zip_format.read_stream(stream, place)


def _read_block(index: int, file: IO[bytes]) -> bytes:
    file.seek(index * _BLOCK_BYTES)
    return file.read(_BLOCK_BYTES)
