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


def each_term(term: Term, *vectors: torch.Tensor) -> torch.Tensor:
    values = np.empty((1, len(vectors[0])))
    filling(term)(values, tuple(each[None] for each in _arrays(vectors, vectors[0].shape)))
    return torch.from_numpy(values[0])


def sum_rows(term: Term, width: int, shape: torch.Size, *operands: Operand) -> torch.Tensor:
    """Takes the width of the blocks. Gives a vector, or a row for each of a term's several values."""
    rows, length = shape
    if not 0 < width <= length:
        raise ValueError(f"Rows of {length} have no blocks of {width}")
    sums = np.empty((values := number_of_values(term), rows))
    summing(term)(sums, length, width, _arrays(operands, (rows, length)))
    return torch.from_numpy(sums if values > 1 else sums[0])


def _arrays(operands: tuple[Operand, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    arrays = tuple([readable(each) if isinstance(each, torch.Tensor) else each for each in operands])
    for each in arrays:
        if isinstance(each, np.ndarray) and each.shape != shape and each.shape != shape[:1]:
            raise ValueError(f"A tensor of shape {each.shape} has no element for each of {tuple(shape)}")
    return arrays


@cache
def number_of_values(term: Term) -> int:
    return len(as_tuple(term(*torch.ones(term.__code__.co_argcount, dtype=torch.float64, device="cpu"))))


@cache
def filling(term: Term) -> Callable[..., None]:
    """The kernel that writes the terms. Its caller checks the shapes."""

    @kernel
    def fill(out: np.ndarray, operands: tuple[Any, ...]) -> None:
        for row in range(out.shape[0]):
            for column in range(out.shape[1]):
                out[row, column] = term(*elements_at(operands, row, column))

    return fill


@cache
def summing(term: Term) -> Callable[..., None]:
    """The kernel that adds them in blocks of that width. Its caller checks the shapes."""

    @kernel
    def sum_rows(sums: np.ndarray, length: int, width: int, operands: tuple[Any, ...]) -> None:
        # One halving is the same as blocks of half the width, and two can be done as the row is read.
        halves_twice = width == length and length % 4 == 0
        width = width if width < length else length // 4 if halves_twice else max(length // 2, 1)
        # Four parts come from memory sooner together than one after the other.
        together = 4 if length == 4 * width else 1
        second_at, third_at = (2 * width, width) if halves_twice else (width, 2 * width)
        # Numba aligns it for vectors, and so each of its rows.
        partial_sums = np.empty((len(sums), -(-width // 4) * 4))
        for row in range(sums.shape[1]):
            for i in range(width if together == 4 else 0):
                first = as_tuple(term(*elements_at(operands, row, i)))
                second = as_tuple(term(*elements_at(operands, row, second_at + i)))
                third = as_tuple(term(*elements_at(operands, row, third_at + i)))
                fourth = as_tuple(term(*elements_at(operands, row, 3 * width + i)))
                for k in range(len(first)):
                    two = first[k] + second[k]
                    partial_sums[k, i] = (
                        two + (third[k] + fourth[k]) if halves_twice else two + third[k] + fourth[k]
                    )
            for i in range(width if together == 1 else 0):
                values = as_tuple(term(*elements_at(operands, row, i)))
                for k in range(len(values)):
                    partial_sums[k, i] = values[k]
            for start in range(together * width, length, width):
                for i in range(min(width, length - start)):
                    values = as_tuple(term(*elements_at(operands, row, start + i)))
                    for k in range(len(values)):
                        partial_sums[k, i] += values[k]
            for k in range(len(sums)):
                sums[k, row] = _halved(partial_sums, k, width)

    return sum_rows


def _halved(partial_sums: np.ndarray, k: int, length: int) -> float:
    operands = (partial_sums,)
    while length > 1:
        half, quarter = length >> 1, length >> 2
        if length & 3 == 0:
            # Two halvings in one pass.
            for i in range(quarter):
                first = partial_sums[k, i] + elements_at(operands, k, half + i)[0]
                second = (
                    elements_at(operands, k, quarter + i)[0] + elements_at(operands, k, half + quarter + i)[0]
                )
                partial_sums[k, i] = first + second
            length = quarter
        else:
            for i in range(half):
                partial_sums[k, i] += elements_at(operands, k, half + i)[0]
            if length & 1:
                partial_sums[k, 0] += partial_sums[k, length - 1]
            length = half
    return partial_sums[k, 0]
