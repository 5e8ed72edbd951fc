"""Counts: int64 tables that are added to in place."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..kernels.counts import count_cells
from ..kernels.elements import readable
from ..kernels.loading import kernels_serve
from .base import Additive
from .masks import count_true, is_on_host

_ENTRIES_IN_CACHE = 1 << 15
_ALL = np.empty(0, np.uint8)

_Part = tuple[torch.Tensor, torch.Tensor | None]
"""Cells, and which of them count."""


class Count(Additive):
    """Adds up booleans or integers over the samples.

    The formula gets an int, or an int64 tensor if each sample has several terms.

    Args:
        terms: A tensor with a row for each sample, or one int to add.
    """

    def __init__(self, terms: torch.Tensor | int) -> None:
        if isinstance(terms, torch.Tensor) and terms.is_floating_point():
            raise TypeError(f"Count takes booleans or integers, got {terms.dtype}. Use Sum for floats.")
        self._terms: torch.Tensor | int | Callable[[], torch.Tensor | int] = terms
        # Summed here, so that the metrics which share this object share the work too.
        self._total = terms if isinstance(terms, int) else _total_of(terms)

    @staticmethod
    def _known(total: np.ndarray | int, terms: Callable[[], torch.Tensor | int]) -> "Count":
        """For a total that was found without a row for each sample. Only a wrapper asks for those."""
        count = Count(0)
        count._terms = terms
        count._total = torch.from_numpy(total) if isinstance(total, np.ndarray) else int(total)
        return count

    def _rows(self) -> torch.Tensor | int:
        return self._terms if isinstance(self._terms, torch.Tensor | int) else self._terms()

    def add_to(self, state: torch.Tensor | int | None) -> torch.Tensor | int:
        return self._total if state is None else state + self._total

    @staticmethod
    def export(state: torch.Tensor | int) -> np.ndarray:
        return np.array(state, np.int64) if isinstance(state, int) else state.cpu().numpy()

    @staticmethod
    def value(merged: np.ndarray) -> torch.Tensor | int:
        return torch.from_numpy(merged) if merged.ndim else int(merged)


class Histogram(Additive):
    """Counts how often each cell of a table is named. The formula gets the int64 table.

    Args:
        cells: Integer indices into the flattened table, of any shape.
        shape: The table's shape.
        where: Which entries count. These must be in the table, but the others may hold any index.
    """

    def __init__(
        self, cells: torch.Tensor, shape: int | tuple[int, ...], where: torch.Tensor | None = None
    ) -> None:
        self._shape = (shape,) if isinstance(shape, int) else shape
        self._parts: Sequence[_Part] = [(cells, None) if where is None else (cells.clone(), where.clone())]
        """Each names cells in its own equal share of the table."""

    @staticmethod
    def _of(cells: torch.Tensor, shape: int | tuple[int, ...], where: torch.Tensor) -> "Histogram":
        """For tensors that will not change, and so need no copies."""
        histogram = Histogram(cells, shape)
        histogram._parts = [(cells, where)]
        return histogram

    @staticmethod
    def _stacked(parts: Sequence[_Part], size: int) -> "Histogram":
        """A table with a row of that size for each part."""
        histogram = Histogram(parts[0][0], (len(parts), size))
        histogram._parts = parts
        return histogram

    def add_to(self, state: torch.Tensor | None) -> torch.Tensor:
        if state is None:
            state = self._parts[0][0].new_zeros(self._shape, dtype=torch.int64)
        for table, (cells, where) in zip(state.view(len(self._parts), -1), self._parts, strict=True):
            _add_cells(table, cells.flatten(), None if where is None else where.flatten())
        return state

    @staticmethod
    def value(merged: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(merged)


def cells_and_ones(cells: torch.Tensor, where: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """What to add where, as flat int64 tensors."""
    cells = cells.flatten().long()
    if where is None:
        return cells, cells.new_ones(1).expand(len(cells))
    # Leaving entries out by a mask would wait for the device, so they add 0 to cell 0 instead.
    ones = where.flatten().long()
    return cells * ones, ones


def _total_of(terms: torch.Tensor) -> torch.Tensor | int:
    if terms.dtype != torch.bool or not is_on_host(terms):
        return terms.sum(0)
    total = count_true(terms.numpy())
    return total if isinstance(total, int) else torch.from_numpy(total)


def _add_cells(table: torch.Tensor, cells: torch.Tensor, where: torch.Tensor | None) -> None:
    is_plain = where is None or (where.dtype == torch.bool and where.shape == cells.shape)
    if len(cells) <= _ENTRIES_IN_CACHE or not (is_plain and is_on_host(cells)):
        table.scatter_add_(0, *cells_and_ones(cells, where))
        return
    if where is not None and where.numpy().all():
        where = None
    for start in range(0, len(cells), _ENTRIES_IN_CACHE):
        piece = slice(start, start + _ENTRIES_IN_CACHE)
        named, counted = cells[piece].long(), None if where is None else where[piece]
        # torch raises for a cell at which the kernel stops.
        if not (kernels_serve(table, named) and _count_by_kernel(table, named, counted)):
            table.scatter_add_(0, *cells_and_ones(named, counted))


def _count_by_kernel(table: torch.Tensor, cells: torch.Tensor, where: torch.Tensor | None) -> bool:
    return count_cells(table.numpy(), readable(cells), _ALL if where is None else readable(where))
