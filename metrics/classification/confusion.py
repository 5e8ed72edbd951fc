"""Confusion matrices."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...common.arguments import check_choice, identity
from ...distributed.discovery import GroupLike
from ..core.limits import cells_that_fit, check_size
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import Setting, one_of, own_total
from ..statistics import Count, Histogram, Invalid, NaNs
from .class_dim import read_classes_from
from .inputs import Labels
from .labels import LabelBatch


def _check_classes(name: str, value: Any) -> int:
    instead = "Precision, Recall and Fbeta keep only three counts for each class"
    return check_size(name, value, 2, math.isqrt(cells_that_fit(8)), instead)


def _check_labels(name: str, value: Any) -> int:
    return check_size(name, value, 2, cells_that_fit(32), "Give the number of columns that y has")


def _zeros(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int64, device="cpu")


class _NumberOfClasses(Setting[int]):
    """The inputs need it too, to read class ids."""

    def __set__(self, metric: Metric, value: Any) -> None:
        super().__set__(metric, value)
        if isinstance(metric.inputs, Labels):
            metric.inputs, metric._feed = replace(metric.inputs, num_classes=value), None


class ConfusionMatrix(Metric):
    """The confusion matrix, in which entry (i, j) counts the targets of class i that were predicted as j.

    The result is an int64 tensor of shape (classes, classes), or a float64 one with ``average``. `IoU`,
    `mIoU`, `DiceCoefficient`, `cmAccuracy`, `cmPrecision` and `cmRecall` are computed from it.

    It takes scores of shape (N, classes, ...) or class ids (N, ...), with targets (N, ...). Targets outside 0
    to ``num_classes - 1`` are left out, which is how segmentation drops pixels with the label 255. A
    predicted id outside that range is an error.

    >>> metric = ConfusionMatrix(2)
    >>> metric.update(([[9, 1], [6, 4], [2, 8], [3, 7]], [0, 1, 1, 255]))
    >>> metric.compute().tolist()
    [[1, 0], [1, 1]]

    Args:
        num_classes: The number of classes, at least 2.
        average: Divides the counts by N ("samples"), by their row's sum ("recall") or by their column's sum
            ("precision").
        skip_unrolling: True by default, as in ignite. Lists of masks of different sizes need False.
        class_dim: The dimension of the classes. With -1, scores have the shape (N, ..., classes), such as
            (batch, tokens, classes).

    Attributes:
        confusion_matrix: The counts of this rank alone.
    """

    inputs = Labels(takes_extras=True)
    terms_are_per_sample = True
    num_classes = _NumberOfClasses(_check_classes, needs_reset=True)
    average = Setting(one_of(None, "samples", "recall", "precision"))
    confusion_matrix = own_total(
        lambda self, own: own["matrix"] if "matrix" in own else _zeros(self.num_classes, self.num_classes)
    )

    # The batch is shared with metrics for which a target out of range is an error. Here it is not.
    _takes_common_terms = False

    def __init__(
        self,
        num_classes: int,
        average: str | None = None,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = True,
        *,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        self.average, self.num_classes = average, num_classes
        read_classes_from(class_dim, self)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        cells, has_target = batch.predicted.add(batch.target, alpha=batch.classes), ~batch.bad_target
        terms = {
            "count": Count(len(batch.tensors[0])),
            "nan": NaNs(batch.nan & has_target, "predictions of NaN"),
            "matrix": Histogram._of(cells, (batch.classes, batch.classes), batch.counts),
            **batch.flags_of_predictions(has_target),
        }
        if batch.y.is_floating_point():
            terms["not_whole"] = Invalid(batch.not_whole, "targets that are not whole", batch.y)
        return terms

    def formula(self, total: Totals) -> Any:
        if self.average == "samples":
            return total.matrix.double() / total.count
        return total.matrix if self.average is None else self.normalize(total.matrix, self.average)

    @staticmethod
    def normalize(matrix: torch.Tensor, average: str) -> torch.Tensor:
        """Divides a matrix by the sums of its rows ("recall") or of its columns ("precision").

        The result is float64. A row or column without counts stays 0.
        """
        check_choice("average", average, ("recall", "precision"))
        sums = matrix.sum(1 if average == "recall" else 0, keepdim=True)
        return matrix.double() / sums.where(sums != 0, 1)

    @property
    def _leaves_out_nan(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.average is None


class MultiLabelConfusionMatrix(Metric):
    """A 2 by 2 confusion matrix, ``[[TN, FP], [FN, TP]]``, for each label of a multilabel problem.

    It takes zeros and ones of shape (N, labels, ...) on both sides. The result is an int64 tensor of shape
    (labels, 2, 2), or a float64 one with ``normalized``.

    >>> metric = MultiLabelConfusionMatrix(2)
    >>> metric.update(([[1, 0], [1, 1]], [[1, 0], [0, 0]]))
    >>> metric.compute().tolist()
    [[[0, 1], [0, 1]], [[1, 1], [0, 0]]]

    Args:
        num_classes: The number of labels, at least 2.
        normalized: Divides each label's four counts by their sum.
        ignore_index: Targets with this value are left out.
        class_dim: The dimension of the labels. With -1, both sides have the shape (N, ..., labels).

    Attributes:
        confusion_matrix: The counts of this rank alone.
    """

    num_classes = Setting(_check_labels, needs_reset=True)
    terms_are_per_sample = True
    confusion_matrix = own_total(
        lambda self, own: (
            _by_label(own["outcomes"], own["counted"])
            if "outcomes" in own
            else _zeros(self.num_classes, 2, 2)
        )
    )

    def __init__(
        self,
        num_classes: int,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        normalized: bool = False,
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        self.num_classes, self.normalized = num_classes, normalized
        self.inputs = Labels(True, ignore_index, class_dim=class_dim, takes_extras=True)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        return {"outcomes": batch.outcomes, "counted": batch.counted}

    def formula(self, total: Totals) -> Any:
        matrices = _by_label(total.outcomes, total.counted)
        return (
            matrices.double() / total.counted.where(total.counted != 0, 1).view(-1, 1, 1)
            if self.normalized
            else matrices
        )

    @property
    def _leaves_out_nan(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not self.normalized

    def _check_layout(self, layout: str) -> None:
        if layout != f"{self.num_classes} labels":
            raise ValueError(
                f"MultiLabelConfusionMatrix has num_classes={self.num_classes}, but this batch has {layout}"
            )


def _by_label(outcomes: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    hits, misses, alarms = outcomes
    if outcomes.is_floating_point() or counted.is_floating_point():
        # Weighted counts are rounded only after the subtraction, which may leave nothing.
        exact = zip(counted.tolist(), outcomes.sum(0).tolist(), strict=True)
        rest = torch.tensor(
            [float(each - others) for each, others in exact], dtype=torch.float64, device="cpu"
        )
    else:
        rest = counted - hits - misses - alarms
    return torch.stack([rest, alarms, misses, hits], dim=1).view(-1, 2, 2)
