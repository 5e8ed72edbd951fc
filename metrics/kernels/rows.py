"""Elementwise terms of rows, and their sums in the order that `row_sums` lays down."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from .elements import as_tuple, elements_at, readable
from .loading import kernel

Term = Callable[..., Any]
Operand = torch.Tensor | float
"""A matrix, a vector with an element for each of its rows, or a float. The first is a matrix."""


def fill(out: torch.Tensor, term: Term, *operands: Operand) -> None:
    """Writes the terms to a contiguous float64 matrix."""
    _filling(term)(out.numpy(), _arrays(operands, out.shape))


def sum_rows(term: Term, width: int, shape: torch.Size, *operands: Operand) -> torch.Tensor:
    """Takes the width of the blocks. Gives a vector, or a column for each of a term's several values."""
    rows, length = shape
    if not 0 < width <= length:
        raise ValueError(f"Rows of {length} have no blocks of {width}")
    sums = np.empty((values := number_of_values(term), rows))
    if length == values == 1 and all(isinstance(each, float) or each.ndim == 2 for each in operands):
        _filling(term)(sums, tuple(each.T if np.ndim(each) else each for each in _arrays(operands, shape)))
    else:
        partial_sums = np.empty((values, width if width < length else -(-length // 2)))
        _summing(term)(sums, partial_sums, length, width < length, _arrays(operands, shape))
    return torch.from_numpy(sums.T if values > 1 else sums[0])


def _arrays(operands: tuple[Operand, ...], shape: torch.Size) -> tuple[Any, ...]:
    for each in operands:
        if not isinstance(each, float) and each.shape not in (shape, shape[:1]):
            raise ValueError(
                f"A tensor of shape {tuple(each.shape)} has no element for each of {tuple(shape)}"
            )
    return tuple(each if isinstance(each, float) else readable(each) for each in operands)


@cache
def number_of_values(term: Term) -> int:
    return len(as_tuple(term(*torch.ones(term.__code__.co_argcount, device="cpu"))))


@cache
def _filling(term: Term) -> Callable[..., None]:
    @kernel
    def fill(out: np.ndarray, operands: tuple[Any, ...]) -> None:
        for row in range(out.shape[0]):
            for column in range(out.shape[1]):
                out[row, column] = term(*elements_at(operands, row, column))

    return fill


@cache
def _summing(term: Term) -> Callable[..., None]:
    @kernel
    def sum_rows(
        sums: np.ndarray, partial_sums: np.ndarray, length: int, has_blocks: bool, operands: tuple[Any, ...]
    ) -> None:
        width = partial_sums.shape[1]
        for row in range(sums.shape[1]):
            # The first two blocks, or else the two halves, are added as they are read.
            step = width if has_blocks else max(length // 2, 1)
            paired = min(step, length - step)
            for i in range(paired):
                first = as_tuple(term(*elements_at(operands, row, i)))
                second = as_tuple(term(*elements_at(operands, row, step + i)))
                for k in range(len(first)):
                    partial_sums[k, i] = first[k] + second[k]
            for i in range(step - paired):
                unpaired = as_tuple(term(*elements_at(operands, row, paired + i)))
                for k in range(len(unpaired)):
                    partial_sums[k, paired + i] = unpaired[k]
            # The further blocks follow, or else an odd last element.
            for start in range(2 * step, length, width):
                for i in range(min(width, length - start)):
                    further = as_tuple(term(*elements_at(operands, row, start + i)))
                    for k in range(len(further)):
                        partial_sums[k, i] += further[k]
            for k in range(len(sums)):
                sums[k, row] = _halved(partial_sums, k, step)

    return sum_rows


def _halved(partial_sums: np.ndarray, k: int, length: int) -> float:
    while length > 1:
        half = length >> 1
        for i in range(half):
            partial_sums[k, i] += elements_at((partial_sums,), k, half + i)[0]
        if length & 1:
            partial_sums[k, 0] += partial_sums[k, length - 1]
        length = half
    return partial_sums[k, 0]
