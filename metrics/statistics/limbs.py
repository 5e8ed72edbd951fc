"""Many exact sums side by side, on the host, with only the limbs that occur.

A `Sum` has 68 limbs for each element, since it must not look at its terms. That is too many for a table
with a million cells, or for a sum of each sample's own.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import torch

from ..exact import Exact, product_parts

Limbs = dict[int, np.ndarray]
"""Number i is the sum of ``limbs[place][i] * 2 ** (32 * place)``. Three more places count NaN and inf."""

_NAN, _PLUS_INF, _MINUS_INF = _NOT_FINITE = (1000, 1001, 1002)
_LOW_BITS = 2**32 - 1
# 2**26 limbs below it can be added in an int64.
_LARGEST_LIMB = 2**36


def sum_by_group(terms: np.ndarray, weights: np.ndarray | None, groups: np.ndarray, size: int) -> Limbs:
    """For each of ``size`` groups, the sum of its terms, each times its weight. Weights are above 0."""
    if weights is None and terms.dtype.kind != "f":
        return carried({0: add_by_group(terms.astype(np.int64, copy=False), groups, size)})
    terms, limbs = terms.astype(np.float64, copy=False), {}
    if not (is_finite := np.isfinite(terms)).all():
        masks = np.isnan(terms), np.isposinf(terms), np.isneginf(terms)
        limbs = {
            at: np.bincount(groups[mask], None, size) for at, mask in zip(_NOT_FINITE, masks, strict=True)
        }
        terms = np.where(is_finite, terms, 0.0)
    for values, exponents in _exact_products(terms, weights):
        for place, limb in _limbs_by_group(values, exponents, groups, size):
            limbs[place] = limbs.get(place, 0) + limb
    return carried(limbs)


def add_by_group(values: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    sums = np.zeros(size, values.dtype)
    np.add.at(sums, groups, values)
    return sums


def carried(limbs: Limbs) -> Limbs:
    """The same numbers, with room for more terms. Each number's limbs depend on that number's alone."""
    limbs, waiting = dict(limbs), sorted(limbs.keys() - _NOT_FINITE, reverse=True)
    while waiting:
        limb = limbs[place := waiting.pop()]
        if (is_large := np.abs(limb) >= _LARGEST_LIMB).any():
            excess = np.where(is_large, limb >> 32, 0)
            if place + 1 not in limbs:
                waiting.append(place + 1)
            limbs[place], limbs[place + 1] = limb - (excess << 32), limbs.get(place + 1, 0) + excess
    return {place: limb for place, limb in limbs.items() if limb.any()}


def as_integers(limbs: Limbs, size: int) -> tuple[np.ndarray, int]:
    """Python's integers, and the power of two by which they are too large."""
    places = limbs.keys() - _NOT_FINITE
    lowest = min([0, *places])
    integers = np.zeros(size, object)
    for place in places:
        integers += limbs[place].astype(object) << 32 * (place - lowest)
    return integers, 1 << -32 * lowest


def as_fractions(limbs: Limbs, size: int) -> list[Exact]:
    """A sum that met NaN or an infinity is that float instead."""
    integers, scale = as_integers(limbs, size)
    sums: list[Exact] = [Fraction(each, scale) for each in integers]
    for place, value in ((_PLUS_INF, math.inf), (_MINUS_INF, -math.inf), (_NAN, math.nan)):
        for index in np.flatnonzero(limbs[place]) if place in limbs else ():
            sums[index] = value + sums[index] if isinstance(sums[index], float) else value
    return sums


def limbs_of(number: Fraction | int) -> Limbs:
    """Of one number, whose denominator is a power of two."""
    lowest = -(number.denominator.bit_length() - 1) // 32
    size, sign = abs(int(number * (1 << -32 * lowest))), -1 if number < 0 else 1
    parts = (size >> shift & _LOW_BITS for shift in range(0, size.bit_length(), 32))
    return {place: np.array([sign * part]) for place, part in enumerate(parts, lowest) if part}


def only_number(limbs: Limbs) -> Exact:
    """As `as_fractions` gives it, but sooner, and as an int if no limb lies after the point."""
    if not limbs.keys().isdisjoint(_NOT_FINITE):
        return as_fractions(limbs, 1)[0]
    lowest = min([0, *limbs])
    integer = sum(limb.item() << 32 * (place - lowest) for place, limb in limbs.items())
    return Fraction(integer, 1 << -32 * lowest) if lowest else integer


def _exact_products(terms: np.ndarray, weights: np.ndarray | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Parts, each with its power of two. That is kept apart, so that no product overflows or vanishes."""
    if weights is None:
        return [(terms, np.zeros(len(terms), np.int32))]
    (a, exponents_of_a), (b, exponents_of_b) = np.frexp(terms), np.frexp(weights)
    parts = product_parts(torch.from_numpy(a), torch.from_numpy(b))
    return [(part.numpy(), exponents_of_a + exponents_of_b) for part in parts]


def _limbs_by_group(
    values: np.ndarray, exponents: np.ndarray, groups: np.ndarray, size: int
) -> Iterator[tuple[int, np.ndarray]]:
    if not len(nonzero := np.flatnonzero(values)):
        return
    fractions, own = np.frexp(values[nonzero])
    integers, exponents = np.ldexp(fractions, 53).astype(np.int64), exponents[nonzero] + own - 53
    places, shifts = (exponents >> 5).astype(np.int64), exponents & 31
    lowest = int(places.min())
    occurs = np.bincount(places - lowest) > 0
    cells = (occurs.cumsum() - 1)[places - lowest] * size + groups[nonzero]
    # The shifted integer has up to 85 bits, in three limbs.
    high = integers >> (32 - shifts)
    for above, piece in enumerate([(integers << shifts) & _LOW_BITS, high & _LOW_BITS, high >> 32]):
        table = add_by_group(piece, cells, int(occurs.sum()) * size).reshape(-1, size)
        yield from zip((np.flatnonzero(occurs) + lowest + above).tolist(), table, strict=True)
