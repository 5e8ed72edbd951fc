"""Exact sums of numbers from 0 to 1, one for each bin. The work does not grow with the number of bins."""

import numpy as np
import torch

from .masks import is_on_host
from .sums import (
    LENGTH_OF_TABLE,
    TERMS_IN_CACHE,
    TERMS_ON_ACCELERATOR,
    UNIT_EXPONENT,
    Accumulator,
    Sum,
    in_limbs,
)


class SumByBin(Sum):
    """The `Sum` of rows that each have their value in their bin, and 0 in all the others.

    Args:
        values: A float64 vector of numbers from 0 to 1.
        bins: An int64 from 0 to ``size`` - 1 for each.
    """

    def __init__(self, values: torch.Tensor, bins: torch.Tensor, size: int) -> None:
        self.values, self.bins, self.size = values, bins, size

    def _is_on_host(self) -> bool:
        return self.values.is_cpu

    def _zero(self) -> Accumulator:
        shape = LENGTH_OF_TABLE, self.size
        return Accumulator(np.zeros(shape, np.int64) if self._is_on_host() else self.bins.new_zeros(shape))

    def _add_terms_to(self, state: Accumulator) -> Accumulator:
        step = TERMS_IN_CACHE if self._is_on_host() else TERMS_ON_ACCELERATOR
        for values, bins in zip(self.values.split(step), self.bins.split(step), strict=True):
            table = state.make_room(len(values))
            if not isinstance(table, np.ndarray):
                _scatter(table, values, bins)
            elif is_on_host(values):
                _add_digits(table, values.numpy(), bins.numpy())
            else:
                _scatter(torch.from_numpy(table), values, bins)
        return state


def _scatter(table: torch.Tensor, values: torch.Tensor, bins: torch.Tensor) -> None:
    limb, parts = in_limbs(values.clone())
    cells = bins.add(limb, alpha=table.shape[1])
    for place, part in enumerate(parts):
        table[place:].view(-1).scatter_add_(0, cells, part)


def _add_digits(table: np.ndarray, values: np.ndarray, bins: np.ndarray) -> None:
    """A limb at a time, from the top. So few digits of 32 bits add up in float64 without rounding."""
    limb, bits = divmod(UNIT_EXPONENT, 32)
    rest = values * 2.0**bits
    while len(rest):
        rest -= (digits := np.floor(rest))
        table[limb] += np.bincount(bins, digits, table.shape[1]).astype(np.int64)
        if 2 * np.count_nonzero(has_more := rest != 0) < len(rest):
            rest, bins = rest[has_more], bins[has_more]
        rest *= 2.0**32
        limb -= 1
