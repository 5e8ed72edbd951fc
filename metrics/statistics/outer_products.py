"""Means and covariances of wide vectors, in memory that does not grow with the samples.

Each vector is rounded to a grid that its own largest element picks, at least 37 bits below that element.
That leaves a float32 as it is, unless it is under 2**-14 of the largest. Nothing is rounded after that.
On the grid an element is two integers of 20 bits, so matrix products of up to 2,048 rows are exact in
float64, in any order and on any number of threads. They are added to limbs, of which only those that
occur are kept.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..exact import product_parts
from ..one_thread import one_thread
from .base import Additive
from .keys import stored_by_name
from .limbs import Limbs, as_integers

LIMIT = 1e60
"""Vectors that hold NaN, or anything this large, are left out."""

_VERSION = "version 1"
_BITS = 20
_ROWS_IN_A_PRODUCT = 2 ** (53 - 2 * (_BITS + 1))
_COLUMNS_IN_CACHE = 64
# For narrower vectors, waking other threads costs more than they save.
_MOST_COLUMNS_ON_ONE_THREAD = 128
# Vectors of about one size share a grid, and so a matrix product.
_EXPONENTS_OF_A_GRID = 4
_LOWEST_EXPONENT = -200
_LOW_BITS = 2**32 - 1


class Moments(NamedTuple):
    """Of all the vectors, in float64.

    Attributes:
        mean: A row of the nearest floats, and a row of what those leave over.
        covariance: Divided by the number of vectors less one.
        was_rounded: Whether an element was not on its grid.
    """

    mean: torch.Tensor
    covariance: torch.Tensor
    was_rounded: bool


class _Totals:
    """The running state. Vectors wait where they are, until there are enough to repay a pass over it."""

    def __init__(self, width: int) -> None:
        self.sums: Limbs = defaultdict(partial(np.zeros, width, np.int64))
        self.products: Limbs = defaultdict(partial(np.zeros, width * (width + 1) // 2, np.int64))
        """Of the upper triangle, row by row."""
        self.rounded = 0
        self._waiting: list[torch.Tensor] = []
        self._rows_waiting = 0
        self._is_half_done = False

    def add(self, vectors: torch.Tensor) -> None:
        for piece in vectors.split(_ROWS_IN_A_PRODUCT):
            if self._rows_waiting + len(piece) > _ROWS_IN_A_PRODUCT:
                self.take_in_waiting()
            self._waiting.append(piece.clone())
            self._rows_waiting += len(piece)

    def take_in_waiting(self) -> None:
        if self._is_half_done:
            raise RuntimeError("Adding up the samples was interrupted, so there is no result until a reset")
        if self._waiting:
            is_narrow = self._waiting[0].shape[1] <= _MOST_COLUMNS_ON_ONE_THREAD
            with one_thread() if is_narrow else nullcontext():
                self._take_in(torch.cat([each.cpu() for each in self._waiting]))
            self._waiting, self._rows_waiting, self._is_half_done = [], 0, False

    def _take_in(self, rows: torch.Tensor) -> None:
        largest = rows.abs().amax(1).double().numpy()
        exponents = np.maximum(np.frexp(largest)[1], _LOWEST_EXPONENT)
        grids = exponents + -exponents % _EXPONENTS_OF_A_GRID
        counts = (largest > 0) & (largest < LIMIT)
        self._is_half_done = True
        for grid in np.unique(grids[counts]).tolist():
            is_on_grid = counts & (grids == grid)
            own = rows if is_on_grid.all() else rows[torch.from_numpy(is_on_grid)]
            self._add_on_grid(own.double(), grid)

    def _add_on_grid(self, rows: torch.Tensor, exponent: int) -> None:
        """All elements are below 2 ** exponent. It changes the rows."""
        step, unit = _BITS + 1, exponent - 2 * _BITS - 1
        high = rows.mul_(2.0 ** (_BITS - exponent)).round()
        low = rows.sub_(high).mul_(2.0**step).round()
        self.rounded += int(np.count_nonzero(low.numpy() != rows.numpy()))
        _add_units(self.sums, 0, high.sum(0).long().numpy(), unit + step)
        _add_units(self.sums, 0, low.sum(0).long().numpy(), unit)

        # The square of the sum gives both mixed products at once.
        parts, start = (low, torch.add(high, low, out=rows), high), 0
        for first in range(0, rows.shape[1], _COLUMNS_IN_CACHE):
            lows, mixed, highs = (_top_of_triangle(part[:, first:]) for part in parts)
            for steps, units in enumerate((lows, mixed - lows - highs, highs)):
                _add_units(self.products, start, units, 2 * unit + steps * step)
            start += len(lows)


@stored_by_name
class OuterProducts(Additive):
    """Adds up the rows of a matrix of floats, and their outer products. `moments_in` reads the totals.

    It works on the host, so it waits for the device once in 2,048 rows.
    """

    def __init__(self, vectors: torch.Tensor) -> None:
        self._vectors = vectors

    def add_to(self, state: _Totals | None) -> _Totals:
        state = state or _Totals(self._vectors.shape[1])
        state.add(self._vectors)
        return state

    @staticmethod
    def export(state: _Totals) -> Any:
        state.take_in_waiting()
        return {
            f"{_VERSION} rounded": np.array(state.rounded, np.int64),
            **{f"{_VERSION} sums {place}": limb for place, limb in state.sums.items()},
            **{f"{_VERSION} products {place}": limb for place, limb in state.products.items()},
        }

    @staticmethod
    def value(merged: np.ndarray) -> np.ndarray:
        return merged


def moments_in(totals: Mapping[str, Any], name: str, count: int, width: int) -> Moments:
    """From the tables of the `OuterProducts` of that name. Each step rounds alike on every processor."""
    if f"{name} {_VERSION} rounded" not in totals:
        raise ValueError("This state is from a later release. Upgrade instep to compute it.")

    def limbs(part: str) -> Limbs:
        start = f"{name} {_VERSION} {part} "
        return {int(key.removeprefix(start)): each for key, each in totals.items() if key.startswith(start)}

    integers, scale = as_integers(limbs("sums"), width)
    sums, mean = (
        torch.tensor(
            [_in_two_floats(each, divisor) for each in integers], dtype=torch.float64, device="cpu"
        ).T
        for divisor in (scale, scale * count)
    )

    # The products less sums * mean. The smallest parts come last, so that a large mean cancels cleanly.
    rows, columns = torch.triu_indices(width, width, device="cpu")
    (sum_high, sum_low), (mean_high, mean_low) = sums[:, rows], mean[:, columns]
    scatter, remainder = product_parts(-sum_high, mean_high)
    for place, limb in reversed(_balanced(limbs("products")).items()):
        scatter += torch.from_numpy(limb * math.ldexp(1.0, 32 * place))
    scatter += remainder - (sum_high * mean_low + sum_low * mean_high)

    covariance = scatter.new_empty(width, width)
    covariance[rows, columns] = covariance[columns, rows] = scatter / (count - 1)
    return Moments(mean, covariance, bool(totals[f"{name} {_VERSION} rounded"]))


def _top_of_triangle(rows: torch.Tensor) -> np.ndarray:
    """The first rows of the upper triangle of ``rows.T @ rows``, one after the other."""
    products = (rows[:, :_COLUMNS_IN_CACHE].T @ rows).numpy()
    return products[~np.tri(*products.shape, k=-1, dtype=bool)].astype(np.int64)


def _add_units(limbs: Limbs, start: int, units: np.ndarray, exponent: int) -> None:
    """Adds units * 2 ** exponent to the numbers from ``start`` on."""
    place, shift = divmod(exponent, 32)
    high = units >> (32 - shift)
    for above, piece in enumerate([(units << shift) & _LOW_BITS, high & _LOW_BITS, high >> 32]):
        limbs[place + above][start : start + len(units)] += piece


def _balanced(limbs: Limbs) -> Limbs:
    """By rising place, and each an int32. A number has one such form, however it was added up."""
    balanced, carry = {}, 0
    for place in range(min(limbs), max(limbs) + 3) if limbs else ():
        total = limbs.get(place, 0) + carry
        carry = (total + 2**31) >> 32
        balanced[place] = np.asarray(total - (carry << 32), np.int32)
    return balanced


def _in_two_floats(numerator: int, denominator: int) -> tuple[float, float]:
    """The float nearest to the quotient, and what it leaves over."""
    above, below = (nearest := numerator / denominator).as_integer_ratio()
    return nearest, (numerator * below - above * denominator) / (denominator * below)
