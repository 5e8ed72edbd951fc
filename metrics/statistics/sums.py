"""Exact sums of floats, as wide fixed-point integers.

A finite float64 is an integer of 53 bits times a power of two, so any sum of them is an integer count
of 2**-1075. That integer is kept in limbs of 32 bits, each in an int64, whose spare bits take carries.
A term touches three limbs, which its exponent picks. No step depends on the values, so none waits for
the device. NaN and the infinities are noted apart, in three counts that matter only as zero or not.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .base import Additive

_LOW_BITS = 2**32 - 1
_LIMBS = 68
_NAN, _PLUS_INF, _MINUS_INF = range(_LIMBS, _LIMBS + 3)
_UNIT_EXPONENT = 1075
_TERMS_PER_PASS = 1 << 16
# A term adds less than 2**33 to a limb.
_ROWS_BETWEEN_CARRIES = 1 << 29


@dataclass
class _Accumulator:
    table: torch.Tensor
    """The limbs and the three counts, along the first dimension."""
    rows_since_carry: int = 0

    def make_room(self, rows: int) -> torch.Tensor:
        """The table, with enough spare bits for that many more rows."""
        if self.rows_since_carry + rows > _ROWS_BETWEEN_CARRIES:
            _carry(self.table)
            self.rows_since_carry = 0
        self.rows_since_carry += rows
        return self.table


class Sum(Additive):
    """Adds up floats over the samples without rounding. Several tensors are all added together.

    The formula gets a `Fraction`, or nested lists of them if each sample has several terms. A sum
    that met NaN or an infinity is that float instead.
    """

    def __init__(self, *terms: torch.Tensor) -> None:
        self._terms = terms

    def add_to(self, state: _Accumulator | None) -> _Accumulator:
        state = state or self._zero()
        if state.table.ndim == 1:
            # Several metrics may add this same object. Only a wide table is too large to make twice.
            state.make_room(self._alone.rows_since_carry).add_(self._alone.table)
            return state
        return self._add_terms_to(state)

    def total(self) -> Any:
        """The sum of these terms alone, for formulas that work on `Samples`. It waits for the device."""
        return self.value(self.export(self._alone))

    @cached_property
    def _alone(self) -> _Accumulator:
        return self._add_terms_to(self._zero())

    def _zero(self) -> _Accumulator:
        first = self._terms[0]
        return _Accumulator(first.new_zeros((_LIMBS + 3, *first.shape[1:]), dtype=torch.int64))

    def _add_terms_to(self, state: _Accumulator) -> _Accumulator:
        for terms in self._terms:
            # Short passes keep the intermediate tensors in the cache.
            for rows in terms.split(max(_TERMS_PER_PASS // max(math.prod(terms.shape[1:]), 1), 1)):
                _accumulate(state.make_room(len(rows)), rows.double())
        return state

    @staticmethod
    def export(state: _Accumulator) -> np.ndarray:
        table = state.table.cpu().numpy().copy()
        _carry(table)
        return table

    @staticmethod
    def value(merged: np.ndarray) -> Any:
        if merged.ndim > 1:
            return [Sum.value(merged[:, index]) for index in range(merged.shape[1])]
        limbs = merged.tolist()
        if limbs[_NAN] or (limbs[_PLUS_INF] and limbs[_MINUS_INF]):
            return math.nan
        if limbs[_PLUS_INF] or limbs[_MINUS_INF]:
            return math.inf if limbs[_PLUS_INF] else -math.inf
        return Fraction(
            sum(limb << 32 * place for place, limb in enumerate(limbs) if limb), 1 << _UNIT_EXPONENT
        )


def _accumulate(table: torch.Tensor, terms: torch.Tensor) -> None:
    finite = terms.nan_to_num(0.0, 0.0, 0.0)
    # This adds only zeros, infinities and NaN, so its order does not matter.
    rest = (terms - finite).sum(0)
    table[_NAN:].add_(torch.stack([rest.isnan(), rest.isposinf(), rest.isneginf()]))
    bits = finite.view(torch.int64)
    # Subnormals have the exponent field 0, but the scale of exponent 1 and no leading bit.
    exponent = ((bits >> 52) & 0x7FF).clamp_(min=1)
    sign = bits >> 63
    integer = (bits & (2**63 - 1)).sub_(exponent - 1, alpha=2**52).bitwise_xor_(sign).sub_(sign)

    limb, shift = exponent >> 5, exponent & 31
    # The shifted integer has up to 85 bits: its lowest 32, and all above them.
    low, high = (integer << shift).bitwise_and_(_LOW_BITS), integer >> (32 - shift)
    table.scatter_add_(0, limb, low)
    table[1:].scatter_add_(0, limb, high & _LOW_BITS)
    table[2:].scatter_add_(0, limb, high >> 32)


def _carry(table: Any) -> None:
    """Moves each limb's excess one place up, which leaves all of them below 2**33."""
    excess = table[: _LIMBS - 1] >> 32
    table[: _LIMBS - 1] &= _LOW_BITS
    table[1:_LIMBS] += excess
