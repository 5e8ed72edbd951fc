"""The inputs of classification metrics: binary, multiclass and multilabel."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ..inputs import Batch, Inputs, shapes_of
from ..statistics import Count, Invalid, NaNs, Statistic


class LabelBatch(Batch):
    """Predicted and true labels as int64, with a row for each position of each sample.

    Attributes:
        kind: "binary", "multiclass" or "multilabel". Multilabel rows have a column for each label.
        classes: Their number, which is 2 for binary inputs.
        predicted, target: The labels. Where `counts` is false they may hold anything.
    """

    def __init__(self, y_pred: torch.Tensor, y: torch.Tensor, kind: str, ignore_index: int | None) -> None:
        super().__init__(y_pred, y)
        self.kind, self.classes = kind, 2 if kind == "binary" else y_pred.shape[1]
        if kind == "multiclass":
            # The largest score is NaN if any is, so one pass finds both the label and the NaNs.
            self._best, predicted = (y_pred.byte() if y_pred.dtype == torch.bool else y_pred).max(dim=1)
            self._best, self.predicted, self._y = self._best.flatten(), predicted.flatten(), y.flatten()
        else:
            self._best, self._y = (self._in_rows(tensor) for tensor in (y_pred, y))
            self.predicted = self._best.long()
        self.target = self._y.long()
        self._wanted = None if ignore_index is None else self.target != ignore_index

    @cached_property
    def counts(self) -> torch.Tensor:
        """Which labels are neither ignored, out of range nor NaN."""
        return self._if_wanted(~(self._bad_target | self._nan))

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        expected = f"outside 0 to {self.classes - 1}" if self.kind == "multiclass" else "other than 0 and 1"
        terms = {
            "count": Count(len(self.target) if self._wanted is None else self.any_in_row(self._wanted)),
            "nan": NaNs(self.any_in_row(self._if_wanted(self._nan)), "predictions of NaN"),
            "bad_target": Invalid(self._if_wanted(self._bad_target), f"targets {expected}", self._y),
        }
        if self.kind != "multiclass":
            bad = self._if_wanted((self._best != 0) & (self._best != 1) & ~self._nan)
            terms["bad_prediction"] = Invalid(bad, f"{self.kind} predictions {expected}", self._best)
        return terms

    def any_in_row(self, mask: torch.Tensor) -> torch.Tensor:
        return mask.any(dim=1) if self.kind == "multilabel" else mask

    @cached_property
    def _nan(self) -> torch.Tensor:
        return self._best.isnan()

    @cached_property
    def _bad_target(self) -> torch.Tensor:
        # Comparing with y itself also catches a float target that is not whole.
        return self.target.clamp(0, self.classes - 1 if self.kind == "multiclass" else 1) != self._y

    def _if_wanted(self, mask: torch.Tensor) -> torch.Tensor:
        return mask if self._wanted is None else mask & self._wanted

    def _in_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.movedim(1, -1).reshape(-1, self.classes) if self.kind == "multilabel" else tensor.flatten()
        )


@dataclass(frozen=True)
class Labels(Inputs):
    """Scores (N, C, ...) with labels (N, ...), or zeros and ones of the same shape on both sides."""

    is_multilabel: bool = False
    ignore_index: int | None = None

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        kind = self._kind(y_pred, y)
        return (
            "binary labels"
            if kind == "binary"
            else f"{y_pred.shape[1]} {'labels' if self.is_multilabel else 'classes'}"
        )

    def read(self, *tensors: torch.Tensor) -> LabelBatch:
        y_pred, y = tensors
        return LabelBatch(y_pred, y, self._kind(y_pred, y), self.ignore_index)

    def _kind(self, y_pred: torch.Tensor, y: torch.Tensor) -> str:
        if self.is_multilabel:
            if y_pred.shape == y.shape and y.ndim > 1 and y.shape[1] > 1:
                return "multilabel"
            expected = "both have the shape (N, labels, ...), with at least 2 labels"
        else:
            if y_pred.shape == y.shape:
                return "binary"
            if y_pred.ndim > 1 and y_pred.shape[1] > 0 and y_pred.shape[:1] + y_pred.shape[2:] == y.shape:
                return "binary" if y_pred.shape[1] == 1 else "multiclass"
            expected = "have the shapes (N, classes, ...) and (N, ...), or one shape if they are binary"
        raise ValueError(f"y_pred and y must {expected}, got {shapes_of(y_pred, y)}")
