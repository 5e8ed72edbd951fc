"""Samples: the values themselves, for formulas that need them all."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch

from .base import Gathered


class _Rows(TypedDict):
    columns: list[torch.Tensor]
    ordered: bool


class Samples(Gathered):
    """Keeps the rows of one or more tensors.

    The formula gets the tensors on the host, with their rows in an order that depends on the values
    alone, and so not on ranks, batches or arrival.

    Args:
        ordered: False saves the sort, for a formula that gives the same bits in any order.
    """

    def __init__(self, *columns: torch.Tensor, ordered: bool = True) -> None:
        self._columns, self._ordered = columns, ordered

    def add_to(self, state: list[_Rows] | None) -> list[_Rows]:
        state = state or []
        # A view would keep alive the whole of a larger tensor.
        columns = [column.clone(memory_format=torch.contiguous_format) for column in self._columns]
        state.append({"columns": columns, "ordered": self._ordered})
        return state

    @staticmethod
    def export(state: list[_Rows]) -> _Rows:
        rows = Samples.merge(state)
        return {"columns": [column.cpu() for column in rows["columns"]], "ordered": rows["ordered"]}

    @staticmethod
    def merge(parts: Sequence[_Rows]) -> _Rows:
        by_column = zip(*(part["columns"] for part in parts), strict=True)
        return {"columns": [torch.cat(chunks) for chunks in by_column], "ordered": parts[0]["ordered"]}

    @staticmethod
    def value(merged: _Rows) -> tuple[torch.Tensor, ...]:
        columns = merged["columns"]
        if not merged["ordered"]:
            return tuple(columns)
        keys = [key for column in columns for key in _sort_keys(column)]
        order = torch.from_numpy(np.lexsort(keys[::-1]))
        return tuple(column[order] for column in columns)


def _sort_keys(column: torch.Tensor) -> np.ndarray:
    """One row of integers for each element of a sample. Unlike floats, they tell -0.0 from 0.0."""
    if column.is_floating_point():
        bits = column.double().view(torch.int64)
        column = torch.where(bits < 0, bits ^ (2**63 - 1), bits)
    return column.reshape(len(column), -1).numpy().T
