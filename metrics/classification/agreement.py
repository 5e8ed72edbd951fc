"""Agreement between predictions and targets, beyond what chance would give."""

import math
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise
from typing import Any

from ...common.arguments import check_choice, check_int, identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Metric, Terms, Totals
from ..statistics import Count, Sum
from .ratings import RatingBatch, Ratings, tallies

_ROOT_PLACES = 256


class CohenKappa(Metric):
    """1 - observed disagreement / the disagreement expected by chance, and 0 if none is expected.

    Takes whole labels of shape (N,) on both sides.

    >>> metric = CohenKappa()
    >>> metric.update(([0, 1, 1, 1], [0, 0, 1, 1]))
    >>> metric.compute()
    0.5

    Args:
        weights: Labels i and j disagree by 1 (None), by |i - j| ("linear") or by (i - j)² ("quadratic").
        check_compute_fn: Has no effect.
        num_classes: Keeps counts for these classes in place of all samples. Targets outside them are
            left out.
    """

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        weights: str | None = None,
        check_compute_fn: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        num_classes: int | None = None,
        *,
        group: GroupLike = None,
    ) -> None:
        check_choice("weights", weights, _BY_CHANCE)
        self.weights = weights
        self.inputs = Ratings(None if num_classes is None else check_int("num_classes", num_classes, 2))
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: RatingBatch) -> Terms:
        gap = (batch.predicted - batch.target).double().abs() * batch.counts
        weighted = gap.sign() if self.weights is None else gap if self.weights == "linear" else gap * gap
        return {"disagreement": Sum(weighted)}

    def formula(self, total: Totals) -> Any:
        by_chance = _BY_CHANCE[self.weights](*tallies(total), total.count)
        return 1 - total.count * total.disagreement / by_chance if by_chance else 0.0


class MatthewsCorrCoef(Metric):
    """(c n - Σ pₖ tₖ) / √((n² - Σ pₖ²) (n² - Σ tₖ²)), and 0 if either side has one class only.

    Of n samples c are right, and class k is predicted pₖ times and is the target tₖ times. Takes scores
    (N, classes) with labels or one-hot targets, or whole labels on both sides, which it has to keep.

    >>> metric = MatthewsCorrCoef()
    >>> metric.update(([1, 1, 0, 0, 0, 0], [1, 0, 1, 0, 0, 0]))
    >>> metric.compute()
    0.25

    Args:
        check_compute_fn: Has no effect.
    """

    inputs = Ratings(takes_scores=True)

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: RatingBatch) -> Terms:
        return {"wrong": Count(batch.predicted != batch.target)}

    def formula(self, total: Totals) -> Any:
        (predicted, actual), n = tallies(total), total.count
        covariance = _unequal_pairs(predicted, actual, n) - n * total.wrong
        variances = _unequal_pairs(predicted, predicted, n) * _unequal_pairs(actual, actual, n)
        if variances <= 0:
            return 0.0
        return Fraction(covariance << _ROOT_PLACES, math.isqrt(variances << 2 * _ROOT_PLACES))


# Each of these adds up the disagreement of all n² pairs of a prediction and a target, without a square table.


def _unequal_pairs(first: Counter[int], second: Counter[int], n: int) -> int:
    return n * n - sum(count * second[label] for label, count in first.items())


def _distances(first: Counter[int], second: Counter[int], n: int) -> int:
    """The gap between two neighbouring labels counts once for each pair that lies across it."""
    total = first_below = second_below = 0
    for label, following in pairwise(sorted(first.keys() | second.keys())):
        first_below += first[label]
        second_below += second[label]
        total += (following - label) * (first_below * (n - second_below) + second_below * (n - first_below))
    return total


def _squared_distances(first: Counter[int], second: Counter[int], n: int) -> int:
    def moment(tally: Counter[int], power: int) -> int:
        return sum(count * label**power for label, count in tally.items())

    return n * (moment(first, 2) + moment(second, 2)) - 2 * moment(first, 1) * moment(second, 1)


_BY_CHANCE = {None: _unequal_pairs, "linear": _distances, "quadratic": _squared_distances}
