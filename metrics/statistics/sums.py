"""Exact sums of floats, as wide fixed-point integers.

A finite float64 is an integer of 53 bits times a power of two, so any sum of them is an integer count
of 2**-1075. That integer is kept in limbs of 32 bits, each in an int64, whose spare bits take carries.
A term touches three limbs, which its exponent picks. No step depends on the values, so none waits for
the device. On the host, peeling is a quicker way to the same integer. NaN and the infinities are noted
apart, in three counts that matter only as zero or not.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch

from ..kernels.loading import kernels_serve
from ..kernels.sums import add_by_peeling
from .base import Additive, Statistic
from .limbs import as_integers
from .masks import is_on_host

_LOW_BITS = 2**32 - 1
_LIMBS = 68
LENGTH_OF_TABLE = _LIMBS + 3
_NAN, _PLUS_INF, _MINUS_INF = range(_LIMBS, LENGTH_OF_TABLE)
UNIT_EXPONENT = 1075
TERMS_IN_CACHE = 1 << 15
_TERMS_IN_KERNEL = 1 << 20
# In one pass, whose temporaries take about 40 bytes for each.
TERMS_ON_ACCELERATOR = 1 << 24
# Each pass goes over some limbs of every column.
_FEWEST_ROWS_IN_A_PASS = 8
# A term adds less than 2**33 to a limb.
_ROWS_BETWEEN_CARRIES = 1 << 29


@dataclass
class Accumulator:
    table: Any
    """The limbs and the three counts, along the first dimension. On the host it is NumPy's."""
    rows_since_carry: int = 0

    def make_room(self, rows: int) -> Any:
        """The table, with enough spare bits for that many more rows."""
        if self.rows_since_carry + rows > _ROWS_BETWEEN_CARRIES:
            _carry(self.table)
            self.rows_since_carry = 0
        self.rows_since_carry += rows
        return self.table


class Sum(Additive):
    """Adds up floats over the samples, without rounding.

    The formula gets a ``Fraction``, or nested lists of them if each sample has several terms. A sum that
    met NaN or an infinity is that float instead.

    >>> Sum(torch.tensor([1e30, 1.0, -1e30])).total()
    Fraction(1, 1)

    Args:
        *terms: A tensor with a row for each sample. Several tensors are all added into the same sum.
    """

    def __init__(self, *terms: torch.Tensor) -> None:
        self._terms = terms

    def add_to(self, state: Accumulator | None) -> Accumulator:
        state = state or self._zero()
        if state.table.ndim == 1:
            # Several metrics may add this same object. Only a wide table is too large to make twice.
            table = state.make_room(self._alone.rows_since_carry)
            table += self._alone.table
            return state
        return self._add_terms_to(state)

    def total(self) -> Any:
        """Returns the sum of these terms alone, for use in a formula. It waits for the device."""
        return self.value(self.export(self._alone))

    @staticmethod
    def _total_together(statistics: Iterable[Statistic]) -> None:
        """On an accelerator, sums of equally many terms become columns of one, and so share operations."""
        by_length: dict[int, list[Sum]] = {}
        for each in statistics:
            if type(each) is Sum and not each._terms[0].is_cpu and "_alone" not in vars(each):
                shapes = {terms.shape for terms in each._terms}
                if len(shapes) == 1 and len(shape := shapes.pop()) == 1:
                    by_length.setdefault(shape[0], []).append(each)
        for sums in by_length.values():
            if len(columns := [terms.double() for each in sums for terms in each._terms]) > 1:
                stacked = torch.stack(columns, 1)
                together = _zero_for(stacked)
                _add_in_passes(together, stacked, TERMS_ON_ACCELERATOR * min(len(columns), 4))
                tables = together.table.split([len(each._terms) for each in sums], 1)
                for each, table in zip(sums, tables, strict=True):
                    own = table.sum(1) if (parts := table.shape[1]) > 1 else table[:, 0]
                    each._alone = Accumulator(own, parts * (together.rows_since_carry + 1))

    @cached_property
    def _alone(self) -> Accumulator:
        return self._add_terms_to(self._zero())

    def _is_surely_finite(self) -> bool:
        """Whether all terms are, if that can be seen without waiting for a device."""
        return self._is_on_host() and not any(self._alone.table[_NAN:].tolist())

    def _is_on_host(self) -> bool:
        return self._terms[0].is_cpu

    def _zero(self) -> Accumulator:
        return _zero_for(self._terms[0])

    def _add_terms_to(self, state: Accumulator) -> Accumulator:
        for terms in self._terms:
            _add_in_passes(state, terms)
        return state

    @staticmethod
    def export(state: Accumulator) -> np.ndarray:
        running = state.table if isinstance(state.table, np.ndarray) else state.table.cpu().numpy()
        if running.ndim == 1:
            table = running.copy()
            _carry(table)
            return table
        table, used = np.zeros(running.shape, np.int64), _rows_in_use(running)
        for row in used:
            table[row] = running[row]
        if limbs := [row for row in used if row < _LIMBS]:
            _carry(table, limbs[0], min(limbs[-1] + 1, _LIMBS - 1))
        return table

    @staticmethod
    def value(merged: np.ndarray) -> Any:
        if merged.ndim > 1:
            return _for_each_sum(merged, Fraction).tolist()
        limbs = merged.tolist()
        if limbs[_NAN] or (limbs[_PLUS_INF] and limbs[_MINUS_INF]):
            return math.nan
        if limbs[_PLUS_INF] or limbs[_MINUS_INF]:
            return math.inf if limbs[_PLUS_INF] else -math.inf
        return Fraction(
            sum(limb << 32 * place for place, limb in enumerate(limbs) if limb), 1 << UNIT_EXPONENT
        )


def rounded_quotients(table: np.ndarray, divisor: int) -> np.ndarray:
    """Each sum of an exported table over a number above 0, rounded once. It makes no fractions."""
    return _for_each_sum(table, lambda total, scale: _quotient(total, scale * divisor)).astype(np.float64)


def _quotient(numerator: int, denominator: int) -> float:
    """`to_float` of that fraction, without the slow search for a common divisor that making one takes."""
    try:
        return numerator / denominator
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def _for_each_sum(table: np.ndarray, of_ratio: Callable[[int, int], Any]) -> np.ndarray:
    """An array of objects. A sum that met NaN or an infinity is that float."""
    flat, (rows_after_point, bits_left) = table.reshape(len(table), -1), divmod(UNIT_EXPONENT, 32)
    limbs = {row - rows_after_point: flat[row] for row in _rows_in_use(table) if row < _LIMBS}
    totals, scale = as_integers(limbs, flat.shape[1])
    sums = np.fromiter(map(of_ratio, totals, repeat(scale << bits_left)), object, len(totals))
    is_nan, is_plus, is_minus = flat[_NAN:] != 0
    sums[is_plus], sums[is_minus], sums[is_nan | (is_plus & is_minus)] = math.inf, -math.inf, math.nan
    return sums.reshape(table.shape[1:])


def _zero_for(terms: torch.Tensor) -> Accumulator:
    shape = (LENGTH_OF_TABLE, *terms.shape[1:])
    # Most limbs are never used, and NumPy's zeros take no memory until they are.
    return Accumulator(
        np.zeros(shape, np.int64) if terms.is_cpu else terms.new_zeros(shape, dtype=torch.int64)
    )


def _add_in_passes(
    state: Accumulator, terms: torch.Tensor, room_on_accelerator: int = TERMS_ON_ACCELERATOR
) -> None:
    for rows in _in_passes(terms, room_on_accelerator):
        table = state.make_room(rows.shape[0])
        if (rest := add_by_peeling(table, rows) if _can_peel(table, rows) else rows) is not None:
            _accumulate(torch.from_numpy(table) if isinstance(table, np.ndarray) else table, rest.double())


def _accumulate(table: torch.Tensor, terms: torch.Tensor) -> None:
    finite = terms.nan_to_num(0.0, 0.0, 0.0)
    # This adds only zeros, infinities and NaN, so its order does not matter. A finite sum adds 0 to a limb.
    rest = (terms - finite).sum(0, keepdim=True).nan_to_num_(1.0, 2.0, 3.0).long()
    table[_NAN - 1 :].scatter_add_(0, rest, rest)
    limb, parts = in_limbs(finite)
    for place, part in enumerate(parts):
        table[place:].scatter_add_(0, limb, part)


def in_limbs(finite: torch.Tensor) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    """The lowest limb of each float64, and what it adds to that and the next two. It overwrites them."""
    # Subnormals have the exponent field 0, but the scale of exponent 1.
    power_of_two = (finite.view(torch.int64) & 0x7FF << 52).clamp_(min=1 << 52)
    integer = finite.div_(power_of_two.view(torch.float64)).mul_(2.0**52).long()

    limb, shift = power_of_two >> 57, (power_of_two >> 52).bitwise_and_(31)
    # The shifted integer has up to 85 bits: its lowest 32, and all above them.
    low, high = (integer << shift).bitwise_and_(_LOW_BITS), integer >> (32 - shift)
    return limb, (low, high & _LOW_BITS, high >> 32)


def _carry(table: Any, start: int = 0, stop: int = _LIMBS - 1) -> None:
    """Moves each limb's excess one place up, which leaves all of them below 2**33."""
    excess = table[start:stop] >> 32
    table[start:stop] &= _LOW_BITS
    table[start + 1 : stop + 1] += excess


def _in_passes(terms: torch.Tensor, room_on_accelerator: int) -> Sequence[torch.Tensor]:
    room = room_on_accelerator
    if terms.is_cpu:
        room = _TERMS_IN_KERNEL if kernels_serve(terms) else TERMS_IN_CACHE
    if terms.numel() <= room:
        return [terms]
    return terms.split(max(room // math.prod(terms.shape[1:]), _FEWEST_ROWS_IN_A_PASS))


def _can_peel(table: Any, terms: torch.Tensor) -> bool:
    is_plain = is_on_host(terms) and not terms.requires_grad
    return is_plain and type(table) is np.ndarray and terms.numel() > 0 and terms.shape[1:] == table.shape[1:]


def _rows_in_use(table: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bitwise_or.reduce(table.reshape(len(table), -1), 1)).tolist()
