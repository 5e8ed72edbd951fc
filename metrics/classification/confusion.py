"""Confusion matrices."""

from collections.abc import Callable
from typing import Any

import torch

from ...common.arguments import check_choice, check_int, identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Metric, Terms, Totals
from ..statistics import Count, Histogram, Invalid, NaNs
from .inputs import LabelBatch, Labels


class ConfusionMatrix(Metric):
    """Entry (i, j) counts the targets of class i that were predicted as class j.

    Takes scores of shape (N, classes, ...) with labels (N, ...). Targets outside 0 to ``num_classes`` - 1
    are left out, which is how segmentation drops the label 255.

    >>> metric = ConfusionMatrix(2)
    >>> metric.update(([[9, 1], [6, 4], [2, 8], [3, 7]], [0, 1, 1, 255]))
    >>> metric.compute().tolist()
    [[1, 0], [1, 1]]

    Args:
        average: Divides the counts by N ("samples"), by their row's sum ("recall") or by their column's
            ("precision").
    """

    inputs = Labels()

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
        group: GroupLike = None,
    ) -> None:
        check_choice("average", average, (None, "samples", "recall", "precision"))
        self.num_classes, self.average = check_int("num_classes", num_classes, 2), average
        self._leaves_out_nan = average is None
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        cells = batch.predicted.add(batch.target, alpha=batch.classes)
        terms = {
            "count": Count(len(batch.tensors[0])),
            "nan": NaNs(batch.nan & ~batch.bad_target, "predictions of NaN"),
            "matrix": Histogram(cells, (batch.classes, batch.classes), batch.counts),
        }
        if batch.y.is_floating_point():
            terms["not_whole"] = Invalid(batch.target != batch.y, "targets that are not whole", batch.y)
        return terms

    def formula(self, total: Totals) -> Any:
        if self.average == "samples":
            return total.matrix.double() / total.count
        return total.matrix if self.average is None else self.normalize(total.matrix, self.average)

    @staticmethod
    def normalize(matrix: torch.Tensor, average: str) -> torch.Tensor:
        """Divides by the sums of rows ("recall") or of columns ("precision"). Empty ones stay 0."""
        check_choice("average", average, ("recall", "precision"))
        sums = matrix.sum(1 if average == "recall" else 0, keepdim=True)
        return matrix.double() / sums.where(sums != 0, 1)

    def _check_layout(self, layout: str) -> None:
        if layout != f"{self.num_classes} classes":
            raise ValueError(
                f"ConfusionMatrix needs scores of shape (N, {self.num_classes}, ...) with labels (N, ...), "
                f"but this batch has {layout}"
            )


class MultiLabelConfusionMatrix(Metric):
    """[[TN, FP], [FN, TP]] for each label, from zeros and ones of shape (N, labels, ...) on both sides.

    >>> metric = MultiLabelConfusionMatrix(2)
    >>> metric.update(([[1, 0], [1, 1]], [[1, 0], [0, 0]]))
    >>> metric.compute().tolist()
    [[[0, 1], [0, 1]], [[1, 1], [0, 0]]]

    Args:
        normalized: Divides each label's four counts by their sum.
        ignore_index: Targets with this value are left out.
    """

    def __init__(
        self,
        num_classes: int,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        normalized: bool = False,
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
        group: GroupLike = None,
    ) -> None:
        self.num_classes, self.normalized = check_int("num_classes", num_classes, 2), normalized
        self._leaves_out_nan = not normalized
        self.inputs = Labels(True, ignore_index)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        return {"outcomes": batch.outcomes, "counted": Count(batch.counts)}

    def formula(self, total: Totals) -> Any:
        hits, misses, alarms = total.outcomes
        rejections = total.counted - hits - misses - alarms
        matrices = torch.stack([rejections, alarms, misses, hits], dim=1).view(-1, 2, 2)
        return matrices.double() / total.counted.clamp(min=1).view(-1, 1, 1) if self.normalized else matrices

    def _check_layout(self, layout: str) -> None:
        if layout != f"{self.num_classes} labels":
            raise ValueError(
                f"MultiLabelConfusionMatrix has num_classes={self.num_classes}, but this batch has {layout}"
            )
