"""One rank reads a checkpoint file for all, since the others may not be able to see its folder."""

import io
from typing import IO

from ....common.urls import redacted
from ....distributed.exchange.broadcast import broadcast
from ....distributed.exchange.channel import Channel
from . import zip_format
from .base import Contents
from .folders import Folder

_CHUNK_BYTES = 1 << 26


def read_on_all_ranks(folder: Folder, name: str, channel: Channel, writer: int, tag: str) -> Contents:
    """Raises FileNotFoundError on all ranks if the file is gone."""
    place, is_writer = redacted(folder.locate(name)), channel.rank == writer
    file = _open_if_there(folder, name) if is_writer else io.BytesIO()
    if not broadcast(channel, tag, file is not None, writer) or file is None:
        raise FileNotFoundError(f"{place} was removed before it could be loaded")
    with file:
        while channel.size > 1 and (chunk := broadcast(channel, tag, file.read(_CHUNK_BYTES), writer)):
            if not is_writer:
                file.write(chunk)
        return zip_format.read_stream(file, place)


def _open_if_there(folder: Folder, name: str) -> IO[bytes] | None:
    try:
        return folder.open(name)
    except FileNotFoundError:
        return None
