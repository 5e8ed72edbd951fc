"""What instep takes from torch.distributed.checkpoint: its resharding, and its ``.metadata`` file.

Its own ``save`` and ``load`` are not used. Their collectives have no deadline, and they unpickle freely.
"""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .dtensors import local_part
from .sharding import offsets_of


class Box(NamedTuple):
    """A block of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        for dim, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            tensor = tensor.narrow(dim, offset, size)
        return tensor


class Piece(NamedTuple):
    """A block, and where its ``torch.save`` lies in a file."""

    box: Box
    file: str
    start: int
    length: int


class Entry(NamedTuple):
    """One tensor in a checkpoint. ``keys`` lead to it in the saved state."""

    keys: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Sequence[Piece]


def overlaps(target: torch.Tensor, boxes: Sequence[Box]) -> Iterator[tuple[int, Box, torch.Tensor]]:
    """To fill this rank's part of ``target``: the number of a box, a block within it, and where that goes."""
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    if (local := local_part(target).detach()).numel():
        own = _chunk(Box(offsets_of(target), local.shape))
        for item in create_read_items_for_chunk_list(
            "", _described(target.shape, target.dtype, boxes), [own]
        ):
            source, destination = (
                Box(item.storage_offsets, item.lengths),
                Box(item.dest_offsets, item.lengths),
            )
            yield item.storage_index.index or 0, source, destination.of(local)


def stock_metadata(entries: Mapping[str, Entry]) -> bytes:
    """The file by which ``torch.distributed.checkpoint.load`` finds those tensors."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

    tensors = {
        name: _described(entry.shape, entry.dtype, [piece.box for piece in entry.pieces])
        for name, entry in entries.items()
    }
    places = {
        MetadataIndex(name, piece.box.offsets, number): _StorageInfo(piece.file, piece.start, piece.length)
        for name, entry in entries.items()
        for number, piece in enumerate(entry.pieces)
    }
    return pickle.dumps(Metadata(tensors, {name: entry.keys for name, entry in entries.items()}, places))


def _described(shape: Sequence[int], dtype: torch.dtype, boxes: Sequence[Box]) -> Any:
    from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata

    return TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), [_chunk(box) for box in boxes])


def _chunk(box: Box) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
