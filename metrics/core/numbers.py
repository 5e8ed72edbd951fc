"""Batches of one row, held as Python's numbers. Making a tensor of each would be most of an update's cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

EXACT_INTEGERS = 2**53
"""A float64 holds every integer up to this one."""


class Numbers(tuple[int | float, ...]):
    """Each stands for a tensor of shape (1,) on the host: an int for int64, and a float for float64."""

    __slots__ = ()


def as_float(value: Any) -> float | None:
    """A number, or a tensor of no dimensions on the host, as the float64 that it becomes. Otherwise None."""
    if type(value) is torch.Tensor:
        if value.ndim or not value.is_cpu or value.is_sparse:
            return None
        value = value.item()
    if isinstance(value, float):
        return float(value)
    return float(value) if type(value) is int and abs(value) <= EXACT_INTEGERS else None


def columns_of(rows: Sequence[Numbers]) -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.from_numpy(np.array(column, np.int64 if type(column[0]) is int else np.float64))
        for column in zip(*rows, strict=True)
    )
