"""Agreement between predictions and targets, beyond what chance would give."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch
from ..core.limits import cells_that_fit, check_size
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import COMPUTE_FN, Setting, one_of
from ..core.tensors import may_hold_nan
from ..statistics import Count, Histogram, Invalid, NaNs, Samples, Statistic, Sum
from ..statistics.flags import NOWHERE
from ..statistics.limbs import as_fractions, sum_by_group
from ..statistics.masks import mask_of
from ..statistics.weights import weights_of
from .class_dim import ByClass, read_classes_from
from .labels import flags_of_ids
from .scores import best_of, comparable
from .zeros_and_ones import narrowed

_ROOT_PLACES = 256


class _RatingBatch(Batch):
    """Pairs of labels. Its common terms include how often each label occurs, which `_tallies` reads.

    Attributes:
        predicted, target: The labels, as int64.
    """

    def __init__(
        self, y_pred: torch.Tensor, y: torch.Tensor, num_classes: int | None, drops_other_targets: bool
    ) -> None:
        super().__init__(y_pred, y)
        self._classes = _columns(y_pred) if _columns(y_pred) > 1 else num_classes
        self._y_pred, self._y = _labels(y_pred), _labels(y)
        self.predicted, self.target = self._y_pred.long(), self._y.long()
        # On the CPU these are bytes if they fit.
        self._predicted, self._target = narrowed(self.predicted), narrowed(self.target)
        self._kept = _are_below(num_classes, self._target) if num_classes and drops_other_targets else None

    def _if_kept(self, mask: torch.Tensor) -> torch.Tensor:
        """With ``drops_other_targets``, the rows whose target is out of range do not count."""
        return mask if self._kept is None or mask is NOWHERE else mask & self._kept

    @cached_property
    def differ(self) -> torch.Tensor:
        return self._if_kept(mask_of(operator.ne, self._predicted, self._target))

    @cached_property
    def gaps(self) -> torch.Tensor:
        """predicted - target where a row counts, and else 0, in a float dtype that also holds the squares."""
        if self._predicted.dtype == self._target.dtype == torch.uint8:
            gaps = self._predicted.float().sub_(self._target.float())
        else:
            gaps = (self._predicted - self._target).double()
        return gaps if self._kept is None else gaps.mul_(self._kept.view(torch.uint8))

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        y_pred, y, classes = self._y_pred, self._y, self._classes
        nan = self._if_kept(mask_of(operator.ne, y_pred, y_pred)) if y_pred.is_floating_point() else NOWHERE
        bad_prediction = self._if_kept(self._is_no_label(y_pred, self._predicted))
        bad_prediction = bad_prediction if nan is NOWHERE else bad_prediction & ~nan
        bad_target = self._is_no_label(y, self._target) if self._kept is None else _not_whole(y, self._target)
        expected = "that are not whole" if classes is None else f"outside 0 to {classes - 1}"
        terms: dict[str, Statistic] = {
            "count": Count(len(y) if self._kept is None else self._kept),
            "nan": NaNs(nan, "predictions of NaN"),
            "bad_prediction": Invalid(bad_prediction, f"predictions {expected}", y_pred),
            "bad_target": Invalid(bad_target, f"targets {expected}", y),
        }
        if classes is None:
            # A table cannot be sized by the labels without waiting for the device. Pieces that are kept as
            # bytes widen again when they are joined with others.
            return terms | {"labels": Samples(self._predicted, self._target, ordered=False)}
        flagged = (mask for mask in (nan, bad_prediction, bad_target) if mask is not NOWHERE)
        is_in_table = self._if_kept(~reduce(operator.or_, flagged))
        return terms | {
            "predicted": Histogram._of(self._predicted, classes, is_in_table),
            "actual": Histogram._of(self._target, classes, is_in_table),
        }

    def _is_no_label(self, values: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        not_whole = _not_whole(values, labels)
        if self._classes is None:
            return not_whole
        outside = ~_are_below(self._classes, labels)
        return outside if not_whole is NOWHERE else outside | not_whole


def _not_whole(values: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return mask_of(operator.ne, values, labels) if values.is_floating_point() else NOWHERE


def _are_below(classes: int, labels: torch.Tensor) -> torch.Tensor:
    return mask_of(lambda labels: (labels >= 0) & (labels < classes), labels)


@dataclass(frozen=True)
class _Ratings(ByClass):
    """Labels (N, ...) with scores (N, classes, ...), or whole numbers of shape (N,) or (N, 1) on both sides.

    With ``num_classes``, those may have any one shape. Without, that of (N, classes) is scores with one-hot
    targets, if it ``takes_one_hot``.
    """

    num_classes: int | None = None
    takes_one_hot: bool = False
    drops_other_targets: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_classes is not None:
            instead = "Leave it out, and the labels are kept in place of a table"
            classes = check_size("num_classes", self.num_classes, 2, cells_that_fit(128), instead)
            object.__setattr__(self, "num_classes", classes)

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        if not (columns := self._scores_in_a_row(y_pred, y)) or 0 in y.shape:
            scores = self.shape_of_scores()
            expected = (
                f"be labels of shape (N,), scores {scores} and labels (N, ...), or with num_classes= "
                "labels of any one shape"
            )
            raise self.wrong_shapes(expected, y_pred, y)
        if self.num_classes is None:
            return "labels" if columns == 1 else f"{columns} classes"
        if columns not in (1, self.num_classes):
            raise ValueError(
                f"num_classes={self.num_classes}, but this batch has scores for {columns} classes"
            )
        # Saved states of kappa have the first of these.
        return "labels" if self.drops_other_targets else f"{self.num_classes} classes"

    def read(self, *tensors: torch.Tensor) -> _RatingBatch:
        y_pred, y = tensors
        has_scores = self._scores_in_a_row(y_pred, y) > 1
        batch = _RatingBatch(
            self.classes_second(y_pred) if has_scores else y_pred.flatten(),
            y if has_scores and y.shape == y_pred.shape else y.flatten(),
            self.num_classes,
            self.drops_other_targets,
        )
        if self.num_classes is not None and not has_scores:
            batch.common_terms |= flags_of_ids(y, self.num_classes, self.class_dim)
        return batch

    def _scores_in_a_row(self, y_pred: torch.Tensor, y: torch.Tensor) -> int:
        """1 for labels, and 0 if the shapes do not fit."""
        if y_pred.shape == y.shape and self.num_classes is not None:
            return 1
        if y_pred.ndim <= 2 and y.shape in [(len(y_pred),), (len(y_pred), 1)]:
            return _columns(y_pred)
        if y_pred.shape == y.shape and y.ndim == 2 and self.takes_one_hot:
            return _columns(y_pred)
        return self.classes_for(y_pred, y)


def _tallies(total: Totals) -> tuple[Counter[int], Counter[int]]:
    """How often each label was predicted, and how often it was the target."""
    if not hasattr(total, "labels"):
        predicted, actual = enumerate(total.predicted.tolist()), enumerate(total.actual.tolist())
    elif (weights := weights_of(total.labels)) is None and all(x.dtype == torch.uint8 for x in total.labels):
        predicted, actual = _occurrences_of_bytes(*(side.numpy() for side in total.labels))
    else:
        predicted, actual = (_occurrences(side.numpy(), weights) for side in total.labels)
    return Counter(dict(predicted)), Counter(dict(actual))


def _occurrences(labels: np.ndarray, weights: np.ndarray | None) -> Iterable[tuple[int, Any]]:
    distinct, counts = np.unique(labels, return_counts=True)
    if weights is None:
        return zip(distinct.tolist(), counts.tolist(), strict=True)
    limbs = sum_by_group(weights, None, np.searchsorted(distinct, labels), len(distinct))
    return zip(distinct.tolist(), as_fractions(limbs, len(distinct)), strict=True)


def _occurrences_of_bytes(first: np.ndarray, second: np.ndarray) -> list[Iterable[tuple[int, int]]]:
    """One count of the pairs is quicker than two of their sides."""
    rows, columns = int(first.max()) + 1, int(second.max()) + 1
    pairs = torch.from_numpy(first.astype(np.uint16) * np.uint16(columns) + second)
    table = Histogram(pairs, (rows, columns)).add_to(None)
    return [enumerate(table.sum(side).tolist()) for side in (1, 0)]


def _columns(tensor: torch.Tensor) -> int:
    return tensor.shape[1] if tensor.ndim > 1 else 1


def _labels(tensor: torch.Tensor) -> torch.Tensor:
    """Labels as they are, or the index of each row's best score. NaN stays NaN."""
    tensor = comparable(tensor)
    if _columns(tensor) == 1:
        return (tensor.double() if tensor.is_floating_point() else tensor).flatten()
    best, index = (each.flatten() for each in best_of(tensor))
    return index.double().masked_fill_(best.isnan(), torch.nan) if may_hold_nan(best) else index


class CohenKappa(Metric):
    """Cohen's kappa: how much better than by chance the predictions agree with the targets, as a float.

    ::

        1 - observed disagreement / disagreement expected by chance

    The result is 0 if no disagreement is expected. It takes whole-number labels of shape (N,) on both sides,
    or scores (N, classes, ...) with targets (N, ...).

    >>> metric = CohenKappa()
    >>> metric.update(([0, 1, 1, 1], [0, 0, 1, 1]))
    >>> metric.compute()
    0.5

    Given labels without ``num_classes``, it keeps all samples, and every rank receives all of them at
    ``compute``. A table of counts could not be sized by the labels without waiting for the device.

    Args:
        weights: How much the labels i and j disagree: by 1 (None), by ``|i - j|`` ("linear") or by
            ``(i - j)²`` ("quadratic"). The quadratic result is exact for labels less than 2²⁶ apart.
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
        num_classes: Keeps counts for this many classes instead of all samples, and lets the two sides be
            labels of any one shape. Targets outside the classes are left out, and a prediction outside them
            is an error.
        class_dim: The dimension of the classes. With -1, scores have the shape (N, ..., classes), such as
            (batch, tokens, classes).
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
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        self.weights = weights
        self.inputs = _Ratings(num_classes, drops_other_targets=True, class_dim=class_dim, takes_extras=True)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: _RatingBatch) -> Terms:
        if self.weights is None:
            return {"disagreement": Sum(batch.differ.view(torch.uint8).float())}
        return {"disagreement": Sum(batch.gaps.abs() if self.weights == "linear" else batch.gaps.square())}

    def formula(self, total: Totals) -> Any:
        by_chance = _BY_CHANCE[self.weights](*_tallies(total), total.count)
        return 1 - total.count * total.disagreement / by_chance if by_chance else 0.0


class MatthewsCorrCoef(Metric):
    """The Matthews correlation coefficient (MCC) of the predictions and the targets, as a float.

    ::

        (c n - Σ pₖ tₖ) / √((n² - Σ pₖ²) (n² - Σ tₖ²))

    Of the n samples, c are right. Class k is predicted pₖ times and is the target tₖ times. The result is 0
    if either side has only one class.

    It takes scores (N, classes, ...) with targets (N, ...), scores (N, classes) with one-hot targets, or
    whole-number labels (N,) on both sides. Given labels without ``num_classes``, it keeps all samples, as
    `CohenKappa` does.

    >>> metric = MatthewsCorrCoef()
    >>> metric.update(([1, 1, 0, 0, 0, 0], [1, 0, 1, 0, 0, 0]))
    >>> metric.compute()
    0.25

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
        num_classes: Keeps counts for this many classes instead of all samples. Two sides of the same shape
            are then always read as class ids, and never as one-hot. An id out of range is an error on either
            side.
        class_dim: The dimension of the classes. With -1, scores have the shape (N, ..., classes), such as
            (batch, tokens, classes).
    """

    inputs = _Ratings(takes_one_hot=True)
    terms_are_per_sample = True
    compute_fn = COMPUTE_FN

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        num_classes: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        if num_classes is not None:
            self.inputs = replace(self.inputs, num_classes=num_classes)
        read_classes_from(class_dim, self)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: _RatingBatch) -> Terms:
        return {"wrong": Count(batch.differ)}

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
