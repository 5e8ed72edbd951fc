"""One rank's file: a ``torch.save`` of each block of its tensors, one after another.

Blocks are small, so that a rank needs little memory to write one, or to take its share of one.
"""

import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import torch

from .....distributed.backends.torch.resharding import Box, Entry, Piece, overlaps
from ...host_copy import memory_of
from ..folders import Folder

_MOST_BLOCK_BYTES = 1 << 23


@dataclass(frozen=True)
class Shard:
    """Stands for a tensor in a state that is being saved.

    Attributes:
        key: The same on all ranks.
        values: What this rank writes of it, if anything. That lies at ``offsets`` in the whole.
    """

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    was_dtensor: bool
    offsets: tuple[int, ...]
    values: torch.Tensor | None


@dataclass(frozen=True)
class StoredTensor:
    """Stands for a tensor in a state that was read, until it is known which part this rank needs."""

    folder: Folder
    entry: Entry
    was_dtensor: bool


def write_part(file: IO[bytes], shards: Iterable[Shard]) -> dict[str, Any]:
    """Returns the file's length and checksum, and for each block its start, length, offsets and sizes."""
    length, checksum, blocks, by_memory = 0, 0, {}, {}
    for shard in shards:
        if shard.values is None or not shard.values.numel():
            continue
        # Tied weights are stored once.
        rows = blocks[shard.key] = by_memory.setdefault((memory_of(shard.values), shard.offsets), [])
        for offsets, block in () if rows else _split(shard.offsets, shard.values.detach()):
            # Of a view, torch would save all that it is a view of.
            own_copy = block.to("cpu", copy=True, memory_format=torch.contiguous_format)
            torch.save(own_copy, buffer := io.BytesIO())
            file.write(data := buffer.getbuffer())
            rows.append([length, len(data), *offsets, *block.shape])
            length, checksum = length + len(data), zlib.crc32(data, checksum)
    return {"length": length, "checksum": checksum, "blocks": blocks}


def fill(targets: Iterable[tuple[StoredTensor, torch.Tensor]]) -> None:
    """Reads this rank's part of each target. Each file is opened once, and read in order."""
    by_file: dict[tuple[Folder, str], list[tuple[Piece, Box, torch.Tensor]]] = {}
    for stored, target in targets:
        pieces = stored.entry.pieces
        for number, source, destination in overlaps(target, [piece.box for piece in pieces]):
            reads = by_file.setdefault((stored.folder, pieces[number].file), [])
            reads.append((pieces[number], source, destination))
    for (folder, name), reads in by_file.items():
        with folder.open(name) as file:
            for piece, source, destination in sorted(reads, key=lambda read: read[0].start):
                file.seek(piece.start)
                data = io.BytesIO(file.read(piece.length))
                destination.copy_(source.of(torch.load(data, map_location="cpu", weights_only=True)))


def _split(offsets: tuple[int, ...], values: torch.Tensor) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    if (size := values.numel() * values.element_size()) <= _MOST_BLOCK_BYTES:
        yield offsets, values
        return
    dim = next(dim for dim, length in enumerate(values.shape) if length > 1)
    rows = max(_MOST_BLOCK_BYTES * values.shape[dim] // size, 1)
    for number, block in enumerate(values.split(rows, dim)):
        yield from _split((*offsets[:dim], offsets[dim] + number * rows, *offsets[dim + 1 :]), block)
