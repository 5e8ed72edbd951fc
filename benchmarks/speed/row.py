"""A row of the tables: one piece of work, and how each library does it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from libraries import Use
from torch.utils._pytree import tree_map_only

SMALL, LARGE = "small", "large"
_FLOORS = {SMALL: 1, LARGE: 0.25}
_DISTINCT_BATCHES = {SMALL: 16, LARGE: 4}


@dataclass
class Row:
    metric: str
    """The name that instep exports."""
    work: str
    size: str
    """A small row is one that does not load Numba."""
    batch: Callable
    """Draws one."""
    uses: list[Use]
    """instep's comes first."""
    updates: int = 500
    floor: float = 0
    """The least that the fastest peer's time over instep's should be, if not the usual one for the size."""
    all_distinct: bool = False
    """Where samples are sorted, a batch that comes again would make ties."""
    ranks: int = 1
    only_compute: bool = False
    note: str = ""

    def __post_init__(self):
        self.floor = self.floor or _FLOORS[self.size]

    def __str__(self):
        return f"{self.metric}, {self.work}"

    def batches(self, device, seed=0):
        torch.manual_seed(seed)
        count = self.updates if self.all_distinct else min(self.updates, _DISTINCT_BATCHES[self.size])
        drawn = [tree_map_only(torch.Tensor, lambda x: x.to(device), self.batch()) for _ in range(count)]
        return list(islice(cycle(drawn), self.updates))


def by(*shape):
    return " x ".join(f"{extent:,}" for extent in shape)
