"""Samples: the values themselves, for formulas that need them all."""

from collections.abc import Sequence

import numpy as np
import torch

from .base import Gathered

_Columns = Sequence[torch.Tensor]


class Samples(Gathered):
    """Keeps the rows of one or more tensors.

    The formula gets the tensors on the host, with their rows in an order that depends on the values
    alone, and so not on ranks, batches or arrival.
    """

    def __init__(self, *columns: torch.Tensor) -> None:
        self._columns = columns

    def add_to(self, state: list[_Columns] | None) -> list[_Columns]:
        state = state or []
        # A view would keep alive the whole of a larger tensor.
        state.append([column.clone(memory_format=torch.contiguous_format) for column in self._columns])
        return state

    @staticmethod
    def export(state: list[_Columns]) -> _Columns:
        return [column.cpu() for column in Samples.merge(state)]

    @staticmethod
    def merge(parts: Sequence[_Columns]) -> _Columns:
        return [torch.cat(chunks) for chunks in zip(*parts, strict=True)]

    @staticmethod
    def value(merged: _Columns) -> tuple[torch.Tensor, ...]:
        keys = [key for column in merged for key in _sort_keys(column)]
        order = torch.from_numpy(np.lexsort(keys[::-1]))
        return tuple(column[order] for column in merged)


def _sort_keys(column: torch.Tensor) -> np.ndarray:
    """One row of integers for each element of a sample. Unlike floats, they tell -0.0 from 0.0."""
    if column.is_floating_point():
        bits = column.double().view(torch.int64)
        column = torch.where(bits < 0, bits ^ (2**63 - 1), bits)
    return column.reshape(len(column), -1).numpy().T
