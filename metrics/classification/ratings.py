"""The inputs of measures of agreement: a label on each side, from a set that need not be known."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ..core.inputs import Batch, Inputs, shapes_of
from ..core.metric import Totals
from ..statistics import Count, Histogram, Invalid, NaNs, Samples, Statistic
from .scores import best_of, comparable


class RatingBatch(Batch):
    """Pairs of labels. Its common terms include how often each label occurs, which `tallies` reads.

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
class Ratings(Inputs):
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

    def read(self, *tensors: torch.Tensor) -> RatingBatch:
        y_pred, y = tensors
        return RatingBatch(y_pred, y, self.num_classes)


def tallies(total: Totals) -> tuple[Counter[int], Counter[int]]:
    """How often each label was predicted, and how often it was the target."""
    if hasattr(total, "labels"):
        found = (np.unique(labels.numpy(), return_counts=True) for labels in total.labels)
        predicted, actual = (zip(labels.tolist(), counts.tolist(), strict=True) for labels, counts in found)
    else:
        predicted, actual = enumerate(total.predicted.tolist()), enumerate(total.actual.tolist())
    return Counter(dict(predicted)), Counter(dict(actual))


def _columns(tensor: torch.Tensor) -> int:
    return tensor.shape[1] if tensor.ndim > 1 else 1


def _labels(tensor: torch.Tensor) -> torch.Tensor:
    """Labels as they are, or the index of each row's best score. NaN stays NaN."""
    tensor = comparable(tensor)
    if _columns(tensor) == 1:
        return (tensor.double() if tensor.is_floating_point() else tensor).flatten()
    best, index = best_of(tensor)
    return index.double().masked_fill(best.isnan(), torch.nan)
