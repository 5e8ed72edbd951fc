"""A batch of predicted and true labels, and the counts that several metrics take from it."""

from functools import cache, cached_property
from typing import Any

import torch

from ..core.inputs import Batch
from ..statistics import Count, Histogram, Invalid, NaNs, Statistic
from ..statistics.flags import NOWHERE
from ..statistics.masks import any_in_rows, mask_of
from .scores import comparable


class LabelBatch(Batch):
    """Predicted and true labels as int64, with a row for each position of each sample.

    Multiclass scores are read already: their ``best`` and its index follow ``y``.

    Attributes:
        kind: "binary", "multiclass" or "multilabel". Multilabel rows have a column for each label.
        classes: Their number, which is 2 for binary inputs.
    """

    def __init__(self, *tensors: torch.Tensor, kind: str, ignore_index: int | None) -> None:
        y_pred, y, *self._best_and_index = tensors
        super().__init__(y_pred, y)
        self.kind, self.classes = kind, 2 if kind == "binary" else y_pred.shape[1]
        self._ignore_index = ignore_index

    @cached_property
    def predicted(self) -> torch.Tensor:
        """Like `target`, it may hold anything where `counts` is false."""
        return self._in_rows(self._best_and_index[1]) if self.kind == "multiclass" else self._best.long()

    @cached_property
    def target(self) -> torch.Tensor:
        return self.y.long()

    @cached_property
    def y(self) -> torch.Tensor:
        """The targets in the same rows, but in the dtype they came in."""
        return self._in_rows(self.tensors[1])

    @cached_property
    def counts(self) -> torch.Tensor:
        """Which labels are neither ignored, out of range nor NaN."""
        return self._if_wanted(~(self.bad_target | self.nan))

    @cached_property
    def wrong(self) -> torch.Tensor:
        """Which of the labels that count were predicted wrongly."""
        return mask_of(lambda a, b, counts: (a != b) & counts, self.predicted, self.target, self.counts)

    @cached_property
    def nan(self) -> torch.Tensor:
        return mask_of(lambda best: best != best, self._best)

    @cached_property
    def bad_target(self) -> torch.Tensor:
        highest = self.classes - 1 if self.kind == "multiclass" else 1
        outside = mask_of(lambda target: (target < 0) | (target > highest), self.target)
        return outside | self.not_whole if self.y.is_floating_point() else outside

    @cached_property
    def not_whole(self) -> torch.Tensor:
        return mask_of(lambda target, y: target != y, self.target, self.y)

    @cached_property
    def wrong_rows(self) -> Count:
        return Count(self._any_in_row(self.wrong))

    @cached_property
    def counted(self) -> Count:
        """How often each multilabel column counts."""
        return Count(self.counts)

    @cached_property
    def outcomes(self) -> Statistic:
        """Hits, misses and false alarms, with a column per class. Binary inputs have class 1 only."""
        if self.kind != "multiclass":
            return Count(self.outcome_masks)
        # A right prediction is a hit. A wrong one is a miss for its target, and a false alarm for itself.
        right = self.counts ^ self.wrong
        parts = [(self.target, right), (self.target, self.wrong), (self.predicted, self.wrong)]
        return Histogram._stacked(parts, self.classes)

    @cached_property
    def outcome_masks(self) -> torch.Tensor:
        """For zeros and ones: which are hits, misses and false alarms, as (rows, 3, labels)."""
        predicted, actual = (
            mask_of(lambda labels, counts: (labels == 1) & counts, each, self.counts).view(len(each), -1)
            for each in (self.predicted, self.target)
        )
        return torch.stack([predicted & actual, actual & ~predicted, predicted & ~actual], dim=1)

    @cached_property
    def outcomes_by_row(self) -> torch.Tensor:
        """How many of its labels are hits, misses and false alarms, in float64."""
        return self.outcome_masks.sum(2, dtype=torch.float64)

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        masks = [self._any_in_row(self._if_wanted(self.nan)), self._if_wanted(self.bad_target)]
        if self.kind != "multiclass":
            bad = mask_of(lambda best: (best != 0) & (best != 1) & (best == best), self._best)
            masks.append(self._if_wanted(bad))
        return {
            "count": Count(self.wanted_rows),
            **_flags(self.kind, self.classes, masks, self.y, self._best),
        }

    @property
    def wanted_rows(self) -> torch.Tensor | int:
        """Those that are not wholly ignored, or the number of all."""
        return len(self.y) if self._wanted is None else self._any_in_row(self._wanted)

    @cached_property
    def _best(self) -> torch.Tensor:
        return self._in_rows(self._best_and_index[0] if self.kind == "multiclass" else self.tensors[0])

    @cached_property
    def _wanted(self) -> torch.Tensor | None:
        ignored = self._ignore_index
        return None if ignored is None else mask_of(lambda target: target != ignored, self.target)

    def _if_wanted(self, mask: torch.Tensor) -> torch.Tensor:
        return mask if self._wanted is None else mask & self._wanted

    def _any_in_row(self, mask: torch.Tensor) -> torch.Tensor:
        return any_in_rows(mask) if self.kind == "multilabel" else mask

    def _in_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = comparable(tensor)
        return (
            tensor.movedim(1, -1).reshape(-1, self.classes) if self.kind == "multilabel" else tensor.flatten()
        )


@cache
def unraised_flags(kind: str) -> dict[str, Statistic]:
    """Those of a binary or multilabel batch that holds no bad value."""
    return _flags(kind, 2, [NOWHERE] * 3, None, None)


def _flags(kind: str, classes: int, masks: list[torch.Tensor], y: Any, y_pred: Any) -> dict[str, Statistic]:
    nan, bad_target, *bad_prediction = masks
    expected = f"outside 0 to {classes - 1}" if kind == "multiclass" else "other than 0 and 1"
    flags: dict[str, Statistic] = {
        "nan": NaNs(nan, "predictions of NaN"),
        "bad_target": Invalid(bad_target, f"targets {expected}", y),
    }
    if bad_prediction:
        flags["bad_prediction"] = Invalid(bad_prediction[0], f"{kind} predictions {expected}", y_pred)
    return flags
