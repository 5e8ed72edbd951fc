"""Agreement between predictions and targets, beyond what chance would give."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch, Inputs, shapes_of
from ..core.limits import cells_that_fit, check_size
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import COMPUTE_FN, Setting, one_of
from ..statistics import Count, Histogram, Invalid, NaNs, Samples, Statistic, Sum
from ..statistics.limbs import as_fractions, sum_by_group
from ..statistics.weights import weights_of
from .scores import best_of, comparable

_ROOT_PLACES = 256


class _RatingBatch(Batch):
    """Pairs of labels. Its common terms include how often each label occurs, which `_tallies` reads.

    Attributes:
        predicted, target: The labels, as int64.
        counts: Which rows count. With ``num_classes``, those whose target is out of range do not.
    """

    def __init__(self, y_pred: torch.Tensor, y: torch.Tensor, num_classes: int | None) -> None:
        super().__init__(y_pred, y)
        self._classes = _columns(y_pred) if _columns(y_pred) > 1 else num_classes
        self._y_pred, self._y = _labels(y_pred), _labels(y)
        self.predicted, self.target = self._y_pred.long(), self._y.long()
        self.counts = torch.ones_like(self.target, dtype=torch.bool)
        if num_classes is not None:
            self.counts = (self.target >= 0) & (self.target < num_classes)

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        nan = self._y_pred.isnan()
        bad_prediction = self._is_no_label(self._y_pred) & ~nan & self.counts
        bad_target = (self._is_no_label(self._y) & self.counts) | (self.target != self._y)
        expected = "that are not whole" if self._classes is None else f"outside 0 to {self._classes - 1}"
        terms: dict[str, Statistic] = {
            "count": Count(self.counts),
            "nan": NaNs(nan & self.counts, "predictions of NaN"),
            "bad_prediction": Invalid(bad_prediction, f"predictions {expected}", self._y_pred),
            "bad_target": Invalid(bad_target, f"targets {expected}", self._y),
        }
        if self._classes is None:
            # A table cannot be sized by the labels without waiting for the device.
            return terms | {"labels": Samples(self.predicted, self.target, ordered=False)}
        is_in_table = self.counts & ~(nan | bad_prediction | bad_target)
        return terms | {
            "predicted": Histogram(self.predicted, self._classes, is_in_table),
            "actual": Histogram(self.target, self._classes, is_in_table),
        }

    def _is_no_label(self, values: torch.Tensor) -> torch.Tensor:
        return values != (
            values.long() if self._classes is None else values.long().clamp(0, self._classes - 1)
        )


@dataclass(frozen=True)
class _Ratings(Inputs):
    """Whole numbers of shape (N,) or (N, 1). With ``takes_scores``, also scores and one-hot targets."""

    num_classes: int | None = None
    takes_scores: bool = False

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        classes = _columns(y_pred) if self.takes_scores else 1
        fits = classes > 0 and _columns(y_pred) == classes and _columns(y) in (1, classes)
        if not fits or len(y_pred) != len(y) or max(y_pred.ndim, y.ndim) > 2:
            scores = ", or y_pred must be scores (N, classes)" if self.takes_scores else ""
            raise ValueError(f"y_pred and y must be labels of shape (N,){scores}, got {shapes_of(y_pred, y)}")
        return "labels" if classes == 1 else f"{classes} classes"

    def read(self, *tensors: torch.Tensor) -> _RatingBatch:
        y_pred, y = tensors
        return _RatingBatch(y_pred, y, self.num_classes)


def _tallies(total: Totals) -> tuple[Counter[int], Counter[int]]:
    """How often each label was predicted, and how often it was the target."""
    if hasattr(total, "labels"):
        predicted, actual = (_occurrences(side.numpy(), weights_of(total.labels)) for side in total.labels)
    else:
        predicted, actual = enumerate(total.predicted.tolist()), enumerate(total.actual.tolist())
    return Counter(dict(predicted)), Counter(dict(actual))


def _occurrences(labels: np.ndarray, weights: np.ndarray | None) -> Iterable[tuple[int, Any]]:
    distinct, counts = np.unique(labels, return_counts=True)
    if weights is None:
        return zip(distinct.tolist(), counts.tolist(), strict=True)
    limbs = sum_by_group(weights, None, np.searchsorted(distinct, labels), len(distinct))
    return zip(distinct.tolist(), as_fractions(limbs, len(distinct)), strict=True)


def _columns(tensor: torch.Tensor) -> int:
    return tensor.shape[1] if tensor.ndim > 1 else 1


def _labels(tensor: torch.Tensor) -> torch.Tensor:
    """Labels as they are, or the index of each row's best score. NaN stays NaN."""
    tensor = comparable(tensor)
    if _columns(tensor) == 1:
        return (tensor.double() if tensor.is_floating_point() else tensor).flatten()
    best, index = best_of(tensor)
    return index.double().masked_fill(best.isnan(), torch.nan)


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

    weights = Setting(one_of(None, "linear", "quadratic"), needs_reset=True)
    terms_are_per_sample = True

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
        self.weights = weights
        if num_classes is not None:
            instead = "Leave it out, and the labels are kept in place of a table"
            num_classes = check_size("num_classes", num_classes, 2, cells_that_fit(128), instead)
        self.inputs = _Ratings(num_classes, takes_extras=True)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: _RatingBatch) -> Terms:
        gap = (batch.predicted - batch.target).double().abs() * batch.counts
        weighted = gap.sign() if self.weights is None else gap if self.weights == "linear" else gap * gap
        return {"disagreement": Sum(weighted)}

    def formula(self, total: Totals) -> Any:
        by_chance = _BY_CHANCE[self.weights](*_tallies(total), total.count)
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

    inputs = _Ratings(takes_scores=True)
    terms_are_per_sample = True
    compute_fn = COMPUTE_FN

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

    def terms(self, batch: _RatingBatch) -> Terms:
        return {"wrong": Count(batch.predicted != batch.target)}

    def formula(self, total: Totals) -> Any:
        (predicted, actual), n = _tallies(total), total.count
        covariance = _unequal_pairs(predicted, actual, n) - n * total.wrong
        variances = _unequal_pairs(predicted, predicted, n) * _unequal_pairs(actual, actual, n)
        if variances <= 0:
            return 0.0
        # Weighted counts are fractions, whose denominators are powers of two.
        scale = variances.denominator << _ROOT_PLACES
        return Fraction(covariance * scale, math.isqrt(int(variances * scale * scale)))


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
