"""Counts: int64 tables that are added to in place."""

from collections.abc import Sequence

import numpy as np
import torch

from .base import Additive


class Count(Additive):
    """Adds up booleans or integers over the samples, or adds one int.

    The formula gets an int, or an int64 tensor if each sample has several.
    """

    def __init__(self, terms: torch.Tensor | int) -> None:
        if isinstance(terms, torch.Tensor) and terms.is_floating_point():
            raise TypeError(f"Count takes booleans or integers, got {terms.dtype}. Use Sum for floats.")
        self._terms = terms
        # Summed here, so that the metrics which share this object share the work too.
        self._total = terms if isinstance(terms, int) else terms.sum(0)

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
        self._parts: Sequence[torch.Tensor] = (cells,)
        self._cells = cells.flatten().long()
        if where is None:
            self._ones = torch.ones_like(self._cells)
        else:
            # Leaving entries out by a mask would wait for the device, so they add 0 to cell 0 instead.
            self._ones = where.flatten().long()
            self._cells = self._cells * self._ones

    @staticmethod
    def _of_parts(
        cells: Sequence[torch.Tensor], shape: tuple[int, ...], where: Sequence[torch.Tensor]
    ) -> "Histogram":
        """For several tensors of one shape, each with a row for each sample. Stacking them is slower."""
        histogram = Histogram(torch.cat(list(cells)), shape, torch.cat(list(where)))
        histogram._parts = cells
        return histogram

    def add_to(self, state: torch.Tensor | None) -> torch.Tensor:
        if state is None:
            state = self._cells.new_zeros(self._shape)
        state.view(-1).scatter_add_(0, self._cells, self._ones)
        return state

    @staticmethod
    def value(merged: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(merged)
