"""Accuracy, of the best score and of the best few."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch

from ...common.arguments import check_int, identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Metric, Terms, Totals
from ..core.tensors import unpack_pair
from ..kernels.loading import load_if_large
from ..statistics import Count
from ..statistics.masks import mask_of
from ..transfers import borrowed
from .inputs import Labels, are_many_plain_scores, get_sequence_transform
from .labels import LabelBatch
from .scores import best_of, comparable, place_of

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)


class OfLabels(Metric):
    """What `Accuracy`, `Precision` and `Recall` have in common."""

    get_sequence_transform = staticmethod(get_sequence_transform)
    terms_are_per_sample = True


class Accuracy(OfLabels):
    """The share of the predictions that are right, as a float.

    It takes scores of shape (N, classes, ...) with targets (N, ...), or zeros and ones of the same shape on
    both sides. Of equal scores, the first one wins. The :doc:`catalogue </reference/catalogue>` has the input
    rules that all classification metrics share.

    >>> import torch
    >>> metric = Accuracy(ignore_index=-100)
    >>> metric.update((torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]]), torch.tensor([0, 1, -100])))
    >>> metric.compute(), metric.num_samples
    (0.5, 2)

    Args:
        is_multilabel: Both sides are zeros and ones of shape (N, labels, ...). A sample is right only if all
            of its labels are right.
        ignore_index: Targets with this value are left out.
        num_classes: Lets predictions also be class ids, in the shape of the targets. They give the same
            result as their one-hot scores, also with 2 classes. It cannot be combined with ``is_multilabel``.
        class_dim: The dimension of the classes. With -1, scores have the shape (N, ..., classes), such as
            (batch, tokens, classes).
    """

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        is_multilabel: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
        num_classes: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        self.inputs = Labels(is_multilabel, ignore_index, num_classes=num_classes, class_dim=class_dim)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        return {"wrong": batch.wrong_rows}

    def formula(self, total: Totals) -> Any:
        return Fraction(total.count - total.wrong, total.count)


class _PlaceBatch(LabelBatch):
    """After ``y`` come the target's own score and its place, in place of the best and its index."""

    @cached_property
    def places(self) -> torch.Tensor:
        return self._best_and_index[1]

    @cached_property
    def predicted(self) -> torch.Tensor:
        return best_of(comparable(self.tensors[0]))[1].flatten()


@dataclass(frozen=True)
class _EnoughScores(Labels):
    """Scores for at least k classes. The labels may also come as a column or a row."""

    k: int = 1

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        y_pred, y = unpack_pair(output, self.takes_extras, takes_single=True)
        return y_pred, y.flatten() if y.ndim > 1 and y_pred.ndim == 2 and y.numel() in y.shape else y

    def _unpack_lightly(self, output: Any) -> tuple[torch.Tensor, ...]:
        y_pred, y = self.unpack(output)
        has_plain_labels = y.dtype in _INTEGERS and y.layout == torch.strided and y.is_cpu
        is_plain = are_many_plain_scores(y_pred, y) and y_pred.is_cpu and has_plain_labels
        if not is_plain or y_pred.shape[1] < self.k:
            return y_pred, y
        # The feed does not see these scores.
        load_if_large(y_pred.numel())
        return y_pred.new_empty((*y_pred.shape, 0)), y, *_places(borrowed(y_pred), borrowed(y))

    def read(self, *tensors: torch.Tensor) -> LabelBatch:
        y_pred, y, *places = tensors
        if not places:
            places = _places(y_pred := self.classes_second(y_pred), y)
        return _PlaceBatch(y_pred, y, *places, kind="multiclass", ignore_index=self.ignore_index)

    def check(self, *tensors: torch.Tensor) -> str:
        super().check(*tensors)
        # The number of candidates may change between batches, as it does in retrieval.
        return ""

    def _kind(self, y_pred: torch.Tensor, y: torch.Tensor) -> str:
        if self.classes_for(y_pred, y) < (fewest := max(self.k, 2)):
            shapes = f"have the shapes {self.shape_of_scores()} and (N, ...)"
            raise self.wrong_shapes(f"{shapes}, with at least {fewest} classes for k={self.k}", y_pred, y)
        return "multiclass"


def _places(y_pred: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scores = comparable(y_pred.detach())
    if scores.ndim > 2:
        scores, y = scores.movedim(1, -1).flatten(0, -2), y.flatten()
    return place_of(comparable(y).long(), scores)


class TopKCategoricalAccuracy(Metric):
    """The share of the samples whose target is among the k highest scores, as a float.

    It takes scores of shape (N, classes, ...), for at least k classes, with targets (N, ...). The number of
    classes may change from batch to batch, as the number of candidates does in retrieval. Of equal scores,
    the first one ranks higher, so ``k=1`` gives `Accuracy`.

    >>> metric = TopKCategoricalAccuracy(k=2)
    >>> metric.update(([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2]], [1, 2]))
    >>> metric.compute()
    0.5

    Args:
        k: How many of the highest scores count as a right answer.
        ignore_index: Targets with this value are left out.
        class_dim: The dimension of the classes. With -1, scores have the shape (N, ..., classes), such as
            (batch, tokens, classes).
    """

    terms_are_per_sample = True

    def __init__(
        self,
        k: int = 5,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        self._k = check_int("k", k, 1)
        self.inputs = _EnoughScores(
            ignore_index=ignore_index, k=self._k, class_dim=class_dim, takes_extras=True
        )
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: _PlaceBatch) -> Terms:
        is_right = mask_of(lambda place, counts: (place < self._k) & counts, batch.places, batch.counts)
        return {"right": Count(is_right)}

    def formula(self, total: Totals) -> Any:
        return Fraction(total.right, total.count)
