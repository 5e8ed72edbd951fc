"""Accuracy."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from ...distributed.arguments import check_int
from ...distributed.discovery import GroupLike
from ..adapter import identity
from ..metric import Device, Metric, Terms, Totals
from ..statistics import Count
from .inputs import LabelBatch, Labels


class Accuracy(Metric):
    """right predictions / all predictions

    Takes scores of shape (N, classes, ...) with labels (N, ...), or zeros and ones on both sides. With
    ``is_multilabel`` a sample is right only if all of its labels are. Of equal scores the first wins.

    >>> import torch
    >>> metric = Accuracy(ignore_index=-100)
    >>> metric.update((torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]]), torch.tensor([0, 1, -100])))
    >>> metric.compute(), metric.num_samples
    (0.5, 2)

    Args:
        ignore_index: Targets with this value are left out.
    """

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        is_multilabel: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
        group: GroupLike = None,
    ) -> None:
        self.inputs = Labels(
            is_multilabel, None if ignore_index is None else check_int("ignore_index", ignore_index)
        )
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        return {"wrong": Count(batch.any_in_row((batch.predicted != batch.target) & batch.counts))}

    def formula(self, total: Totals) -> Any:
        return Fraction(total.count - total.wrong, total.count)
