"""The items of a list state, for many batches, as one tensor. Many small ones are slow to send and save."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, TypedDict

import torch

from ...common.nested import map_tensors


class Packed(TypedDict):
    counts: list[int]
    """How many items each batch has."""
    items: Any
    """A list of them, or one tensor with the rows of all."""
    lengths: list[int] | None
    """How many of those rows each item has."""


def pack(by_batch: Sequence[list[Any]]) -> Packed:
    counts, items = [*map(len, by_batch)], [item for own in by_batch for item in own]
    have_rows = all(type(item) is torch.Tensor and item.ndim for item in items)
    if have_rows and len({(item.dtype, item.device, item.shape[1:]) for item in items}) == 1:
        return Packed(counts=counts, items=torch.cat(items), lengths=[item.shape[0] for item in items])
    return Packed(counts=counts, items=items, lengths=None)


def on_host(packed: Packed) -> Packed:
    return {**packed, "items": map_tensors(torch.Tensor.cpu, packed["items"])}


def unpack(packed: Packed) -> list[list[Any]]:
    """The items of each batch."""
    items, lengths = packed["items"], packed["lengths"]
    each = iter(items if lengths is None else items.split(lengths))
    return [[*islice(each, count)] for count in packed["counts"]]
