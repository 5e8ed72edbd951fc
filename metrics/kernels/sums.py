"""Adds terms to the limbs of an exact sum, by peeling.

Adding a much larger number to a term rounds it to a whole number of units, which can be read from the
result's bits. Such integers add up without rounding, many at once. What the rounding left is exact too,
and is peeled again. So this looks at values, and serves only on the host.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from .elements import bits_of, elements_at, from_bits, readable
from .loading import kernel, kernels_serve
from .rows import Term

_LOW_BITS = 2**32 - 1
_FRACTION_BITS = 2**52 - 1
# The number that is added has an exponent field this much above a term's, and must itself be finite.
_ABOVE, _HIGHEST_FIELD = 2, 2045
# One term is at most 2**51 units.
_ROWS_IN_AN_INT64 = 1 << 10
_MOST_PEELS = 4
_FEWEST_LANES, _MOST_LANES = 128, 1024


def add_by_peeling(table: np.ndarray, terms: torch.Tensor) -> torch.Tensor | None:
    """Each limb of the table has the shape of a row of the terms.

    Returns what is left to add: all if a term is NaN, infinite or nearly so, and some if sizes vary widely.
    """
    if terms.shape[1:] != table.shape[1:]:
        raise ValueError(f"Sums of shape {table.shape[1:]} take no terms of shape {tuple(terms.shape)}")
    limbs = table.reshape(len(table), -1)
    if kernels_serve(terms):
        return None if _peel_twice(limbs, readable(terms).reshape(1, -1)) else terms
    rest = terms.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    return None if _peel_with_numpy(limbs, rest.numpy().reshape(-1, limbs.shape[1])) else rest


def add_terms(limbs: np.ndarray, term: Term, vectors: Sequence[torch.Tensor]) -> int:
    """Adds a function of the vectors' elements to one sum, and returns how many it has done.

    It stops ahead of a term that is NaN, infinite or nearly so.
    """
    if len({vector.shape for vector in vectors}) > 1 or vectors[0].ndim != 1:
        raise ValueError(f"Expected vectors of one length, got {[tuple(each.shape) for each in vectors]}")
    return _peeling(term)(limbs[:, None], tuple(readable(vector)[None] for vector in vectors))


def _peel_with_numpy(limbs: np.ndarray, rest: np.ndarray) -> bool:
    spare_bits = (len(rest) // _ROWS_IN_AN_INT64).bit_length()
    for _ in range(_MOST_PEELS):
        if not (largest := float(max(rest.max(), -rest.min()))):
            return True
        field = max(math.frexp(largest)[1] + 1022 + _ABOVE + spare_bits, 1)
        if field > _HIGHEST_FIELD or not math.isfinite(largest):
            return False
        large = math.ldexp(1.5, field - 1023)
        rounded = rest + large
        units = (rounded.view(np.int64) - _bits_of_large(field)).sum(0)
        _add_units(limbs, *((0, units.item()) if len(units) == 1 else (slice(None), units)), field)
        rounded -= large
        rest -= rounded
    return not rest.any()


@kernel
def _peel_twice(limbs: np.ndarray, terms: np.ndarray) -> bool:
    """The terms come as one row. Two peels take 104 bits, so few terms have a rest, and those go singly."""
    count, columns, largest = terms.shape[1], limbs.shape[1], 0
    for place in range(count):
        largest = max(largest, bits_of(elements_at((terms,), 0, place)[0]) & (2**63 - 1))
    upper = (largest >> 52) + _ABOVE
    if upper > _HIGHEST_FIELD:
        return False
    lower = max(upper - 52, 1)

    # Narrow rows are laid side by side, so that the innermost loop is long.
    stride = columns * -(-_FEWEST_LANES // columns)
    units = np.empty((2, _MOST_LANES), np.int64)
    for first in range(0, count, stride * _ROWS_IN_AN_INT64):
        end = min(first + stride * _ROWS_IN_AN_INT64, count)
        for offset in range(0, min(stride, end - first), _MOST_LANES):
            lanes = min(stride - offset, end - first, _MOST_LANES)
            units[:, :lanes] = 0
            for start in range(first + offset, end, stride):
                has_rest = 0
                for lane in range(min(lanes, end - start)):
                    high, rest = _peeled(elements_at((terms,), 0, start + lane)[0], upper)
                    low, rest = _peeled(rest, lower)
                    units[0, lane] += high
                    units[1, lane] += low
                    has_rest |= bits_of(rest) << 1
                for lane in range(min(lanes, end - start) if has_rest else 0):
                    rest = _peeled(_peeled(elements_at((terms,), 0, start + lane)[0], upper)[1], lower)[1]
                    _add_term(limbs, (offset + lane) % columns if stride > columns else offset + lane, rest)
            for lane in range(lanes):
                column = (offset + lane) % columns if stride > columns else offset + lane
                for peel, field in enumerate((upper, lower)):
                    if units[peel, lane]:
                        _add_units(limbs, column, units[peel, lane], field)
    return True


@cache
def _peeling(term: Term) -> Callable[..., int]:
    @kernel
    def peel_terms(limbs: np.ndarray, operands: tuple[np.ndarray, ...]) -> int:
        count, rests = operands[0].shape[1], np.empty(_ROWS_IN_AN_INT64)
        for start in range(0, count, len(rests)):
            length, sizes = min(len(rests), count - start), 0
            for i in range(length):
                rests[i] = term(*elements_at(operands, 0, start + i))
                sizes = max(sizes, bits_of(rests[i]) & (2**63 - 1))
            while sizes:
                upper, high_sum, low_sum = (sizes >> 52) + _ABOVE, 0, 0
                if upper > _HIGHEST_FIELD:
                    return start
                lower, sizes = max(upper - 52, 1), 0
                for i in range(length):
                    high, rest = _peeled(rests[i], upper)
                    low, rests[i] = _peeled(rest, lower)
                    high_sum, low_sum = high_sum + high, low_sum + low
                    sizes = max(sizes, bits_of(rests[i]) & (2**63 - 1))
                _add_units(limbs, 0, high_sum, upper)
                _add_units(limbs, 0, low_sum, lower)
        return count

    return peel_terms


def _bits_of_large(field: int) -> int:
    """Of 1.5 times a power of two, which keeps its exponent when a term of either sign is added."""
    return field << 52 | 1 << 51


def _peeled(term: float, field: int) -> tuple[int, float]:
    large = from_bits(_bits_of_large(field))
    rounded = term + large
    return bits_of(rounded) - _bits_of_large(field), term - (rounded - large)


def _add_term(limbs: np.ndarray, column: int, term: float) -> None:
    if term:
        field = bits_of(term) >> 52 & 0x7FF
        # Subnormals have the exponent field 0, but the scale of exponent 1 and no leading bit.
        units = bits_of(term) & _FRACTION_BITS | (1 << 52 if field else 0)
        _add_units(limbs, column, units if term > 0 else -units, max(field, 1))


def _add_units(limbs: np.ndarray, column: Any, units: Any, field: int) -> None:
    """A unit is the last bit of a float with that exponent field."""
    limb, shift = field >> 5, field & 31
    high = units >> (32 - shift)
    limbs[limb, column] += (units << shift) & _LOW_BITS
    limbs[limb + 1, column] += high & _LOW_BITS
    limbs[limb + 2, column] += high >> 32
