"""What each batch added to the list states, and two orders for those batches.

The *data's order* is the one in which one process would have met them. `eval_loader` tells it. Without
that it is assumed that batch k went to rank k mod size, so it depends on who held which batch. The *order
of values* depends on the batches alone, but is not the one that the plain metric sees.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

import torch

from ...distributed.data.positions import latest_positions
from ...distributed.exchange.wire import digest
from ..statistics.base import Gathered
from ..statistics.keys import stored_by_name
from .packing import Packed, on_host, pack, unpack

Items = list[list[Any]]
"""One batch's new items, for each list state."""
Place = tuple[int, int] | None
"""The number of a batch's pass over a data set, and where it starts in that. None if that is not known."""


class Passes:
    """Counts a rank's passes, such as one over real images and one over generated ones."""

    def __init__(self) -> None:
        self._number, self._latest = 0, None

    def place_of_batch(self) -> Place:
        if (positions := latest_positions()) is None:
            return None
        if self._latest is not None and positions is not self._latest:
            self._number += positions.start <= self._latest.start
        self._latest = positions
        return self._number, positions.start


class Stretch(TypedDict):
    """Batches that one rank met one after the other."""

    rank: int
    age: int
    """How often they have been saved and loaded. The older ones came first."""
    places: list[Place]
    lists: list[Packed]
    """One for each list state."""


@stored_by_name
class KeptBatches(Gathered):
    """The formula gets a list of `Stretch`."""

    def __init__(self, rank: int, places: list[Place], batches: list[Items]) -> None:
        lists = [*map(pack, zip(*batches, strict=True))]
        self._stretch = Stretch(rank=rank, age=0, places=places, lists=lists)

    def add_to(self, state: list[Stretch] | None) -> list[Stretch]:
        state = state or []
        state.append(self._stretch)
        return state

    @staticmethod
    def export(state: list[Stretch]) -> list[Stretch]:
        return [{**stretch, "lists": [*map(on_host, stretch["lists"])]} for stretch in state]

    @staticmethod
    def merge(parts: Sequence[list[Stretch]]) -> list[Stretch]:
        return [stretch for part in parts for stretch in part]

    @staticmethod
    def value(merged: list[Stretch]) -> list[Stretch]:
        return merged


def aged(stretches: Sequence[Stretch]) -> list[Stretch]:
    return [{**stretch, "age": stretch["age"] + 1} for stretch in stretches]


class _Batch(NamedTuple):
    age: int
    turn: int
    rank: int
    place: Any
    items: Items


def in_order_of_data(stretches: Sequence[Stretch]) -> tuple[list[Items], bool]:
    """The batches, and whether their order is known rather than assumed."""
    batches, turns = [], Counter[tuple[int, int]]()
    for stretch in stretches:
        age, rank = stretch["age"], stretch["rank"]
        for place, *items in zip(stretch["places"], *map(unpack, stretch["lists"]), strict=True):
            batches.append(_Batch(age, turns[age, rank], rank, place, items))
            turns[age, rank] += 1
    # Without a second rank at one time, they arrived in order.
    is_known = len(turns) == len({age for age, _ in turns})
    batches.sort(key=lambda batch: (-batch.age, batch.turn, batch.rank))
    if not is_known and _have_sure_places(batches):
        batches.sort(key=lambda batch: (-batch.age, batch.place))
        is_known = True
    return [batch.items for batch in batches], is_known


def in_order_of_values(batches: Sequence[Items]) -> list[Items]:
    return sorted(batches, key=_digest_of)


def _digest_of(batch: Items) -> list[list[str]]:
    return [[*map(_digest_of_item, items)] for items in batch]


def _digest_of_item(item: Any) -> str:
    """`digest` alone would take longer for small tensors than all the rest of a ``compute``."""
    if type(item) is not torch.Tensor or item.dtype == torch.bfloat16:
        return digest(item)
    return f"{hashlib.sha256(item.numpy().tobytes()).hexdigest()} {item.dtype} {item.shape}"


def _have_sure_places(batches: Sequence[_Batch]) -> bool:
    """No rank went back or missed a pass, and no two ranks had one batch."""
    if any(batch.place is None for batch in batches):
        return False
    by_rank = sorted(batches, key=lambda batch: (batch.age, batch.rank))
    if any((a.age, a.rank) == (b.age, b.rank) and a.place > b.place for a, b in pairwise(by_rank)):
        return False
    passes = {(batch.age, batch.rank): batch.place[0] for batch in by_rank}
    if len({(age, last) for (age, _), last in passes.items()}) > len({age for age, _ in passes}):
        return False
    holders = {(batch.age, batch.place, batch.rank) for batch in batches}
    return len(holders) == len({holder[:2] for holder in holders})
