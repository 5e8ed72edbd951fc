"""A batch of predicted and true labels, and the counts that several metrics take from it."""

from functools import cache, cached_property
from typing import Any

import torch

from ..core.inputs import Batch
from ..statistics import Count, Histogram, Invalid, NaNs, Statistic, Suspect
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

    def __init__(self, *tensors: torch.Tensor, kind: str, ignore_index: int | None, classes: int = 0) -> None:
        y_pred, y, *self._best_and_index = tensors
        super().__init__(y_pred, y)
        self.kind, self.classes = kind, classes or (2 if kind == "binary" else y_pred.shape[1])
        self._ignore_index = ignore_index
        self.read_as_ids: dict[int, IdBatch] = {}
        """By the number of classes, for the members of a group that do not take it for binary."""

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
        outside = _are_outside(self.classes if self.kind == "multiclass" else 2, self.target)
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
            **self.flags_of_predictions(self._wanted),
        }

    def flags_of_predictions(self, where: torch.Tensor | None) -> dict[str, Statistic]:
        """Those that multiclass predictions can raise in these rows, apart from NaN."""
        return {}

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


class IdBatch(LabelBatch):
    """Class ids on both sides. It counts as their one-hot scores would."""

    def __init__(
        self, *tensors: torch.Tensor, classes: int, class_dim: int, ignore_index: int | None
    ) -> None:
        super().__init__(*tensors, kind="multiclass", ignore_index=ignore_index, classes=classes)
        self._class_dim = class_dim

    @cached_property
    def predicted(self) -> torch.Tensor:
        return self._best.long()

    @cached_property
    def counts(self) -> torch.Tensor:
        return self._if_wanted(~(self.bad_target | self._is_no_class))

    def flags_of_predictions(self, where: torch.Tensor | None) -> dict[str, Statistic]:
        bad = self._is_no_class & ~self.nan
        what = f"predictions other than the class ids 0 to {self.classes - 1}"
        return {
            "bad_prediction": Invalid(bad if where is None else bad & where, what, self._best),
            **flags_of_ids(self.tensors[1], self.classes, self._class_dim),
        }

    @cached_property
    def _best(self) -> torch.Tensor:
        return self._in_rows(self.tensors[0])

    @cached_property
    def _is_no_class(self) -> torch.Tensor:
        outside = _are_outside(self.classes, self.predicted)
        if not self._best.is_floating_point():
            return outside
        return outside | mask_of(lambda ids, given: ids != given, self.predicted, self._best)


def flags_of_ids(y: torch.Tensor, classes: int, class_dim: int) -> dict[str, Statistic]:
    """One-hot or multilabel rows on both sides would pass for the ids 0 and 1."""
    if y.ndim < 2 or classes not in (y.shape[1], y.shape[-1]):
        return {}
    y, dim = comparable(y), class_dim if y.shape[class_dim] == classes else -class_dim
    ones = (y == 1).sum(dim)
    # Some rows may have no class, and a sequence or two of ids may look like this by chance.
    is_suspect = ((y == 0) | (y == 1)).all() & (ones.count_nonzero() > max(ones.numel() // 2, 2))
    if classes == 2:
        is_suspect &= ones.max() == 1
    what = (
        "targets that look one-hot or multilabel, but are read as class ids "
        f"(take argmax({dim}) of both sides, or use a multilabel metric)"
    )
    return {"one_hot": Suspect(is_suspect.expand(len(y)), what)}


def _are_outside(classes: int, labels: torch.Tensor) -> torch.Tensor:
    return mask_of(lambda labels: (labels < 0) | (labels >= classes), labels)


@cache
def unraised_flags(kind: str) -> dict[str, Statistic]:
    """Those of a binary or multilabel batch that holds no bad value."""
    return _flags(kind, 2, [NOWHERE] * 3, None, None)


def _flags(kind: str, classes: int, masks: list[torch.Tensor], y: Any, y_pred: Any) -> dict[str, Statistic]:
    nan, bad_target, *bad_prediction = masks
    expected = f"outside 0 to {classes - 1}" if kind == "multiclass" else "other than 0 and 1"
    of_ids = "class ids need a metric with num_classes="
    flags: dict[str, Statistic] = {
        "nan": NaNs(nan, "predictions of NaN"),
        "bad_target": Invalid(bad_target, f"targets {expected}" + f" ({of_ids})" * (kind == "binary"), y),
    }
    if bad_prediction:
        cure = f" (scores need a threshold, and {of_ids})" * (kind == "binary")
        flags["bad_prediction"] = Invalid(bad_prediction[0], f"{kind} predictions {expected}{cure}", y_pred)
    return flags
