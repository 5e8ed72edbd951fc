"""Whether predicted probabilities come true as often as they say."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch

from ...common.arguments import check_choice, identity
from ...distributed.discovery import GroupLike
from ..core.limits import check_size
from ..core.metric import Device, Metric, Terms, Totals
from ..exact import square_root
from ..statistics import Count, Histogram, Invalid, NaNs, Statistic, Suspect
from ..statistics.masks import mask_of
from ..statistics.sums_by_bin import SumByBin
from .class_dim import ByClass
from .inputs import Labels
from .labels import LabelBatch
from .scores import best_of, comparable
from .softmax import Softmax

_MOST_BINS = 1 << 16
# Fewer rows of several labels may well have one each by chance.
_FEWEST_ONE_HOT = 32


class _ConfidenceBatch(LabelBatch):
    """Each row claims, with some confidence, that its target is 1 (binary) or its best class (multiclass)."""

    def __init__(
        self, *tensors: torch.Tensor, kind: str, ignore_index: int | None, from_logits: bool
    ) -> None:
        super().__init__(*tensors, kind=kind, ignore_index=ignore_index)
        self._from_logits = from_logits

    @cached_property
    def confidence(self) -> torch.Tensor:
        """In float64. It may hold anything where `counts` is false."""
        if not self._from_logits:
            return self._best.double()
        if self.kind == "multiclass":
            return Softmax(self.tensors[0]).totals().reciprocal()
        # torch's sigmoid rounds by a sample's place in the batch.
        return self._best.double().neg().exp_().add_(1).reciprocal_()

    @cached_property
    def came_true(self) -> torch.Tensor:
        if self.kind == "binary":
            return mask_of(lambda target: target == 1, self.target)
        return mask_of(lambda target, predicted: target == predicted, self.target, self.predicted)

    @cached_property
    def nan(self) -> torch.Tensor:
        return mask_of(lambda confidence: confidence != confidence, self.confidence)

    @cached_property
    def counts(self) -> torch.Tensor:
        bad = self.bad_target | self.nan
        return self._if_wanted(~(bad if self._from_logits else bad | self._is_no_probability))

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        terms: dict[str, Statistic] = {
            "count": Count(self.wanted_rows),
            "nan": NaNs(self._if_wanted(self.nan), "predictions without a probability, such as NaN"),
            "bad_target": Invalid(
                self._if_wanted(self.bad_target),
                f"targets other than the classes 0 to {self.classes - 1}",
                self.y,
            ),
        }
        if not self._from_logits:
            what = "probabilities outside 0 to 1 (logits need from_logits=True)"
            terms["bad_prediction"] = Invalid(self._if_wanted(self._is_no_probability), what, self._extreme)
        return terms

    @cached_property
    def _extreme(self) -> torch.Tensor:
        """A row's lowest score if that is negative, and else its highest."""
        if self.kind == "binary":
            return self._best
        lowest = comparable(self.tensors[0]).amin(1).flatten().double()
        return lowest.where(lowest < 0, self.confidence)

    @cached_property
    def _is_no_probability(self) -> torch.Tensor:
        return mask_of(lambda score: (score < 0) | (score > 1), self._extreme)


@dataclass(frozen=True)
class _Confidences(Labels):
    """The shapes of `Labels`, but binary predictions are scores too."""

    from_logits: bool = False

    # Those of Labels keep too little of the scores.
    unpack = ByClass.unpack
    _unpack_lightly = ByClass._unpack_lightly

    def read(self, *tensors: torch.Tensor) -> _ConfidenceBatch:
        y_pred, y = tensors
        kind, best = self._kind(y_pred, y), ()
        if kind == "multiclass":
            best = best_of(comparable(y_pred := self.classes_second(y_pred)))
        batch = _ConfidenceBatch(
            y_pred, y, *best, kind=kind, ignore_index=self.ignore_index, from_logits=self.from_logits
        )
        if y.shape == y_pred.shape and y.ndim > 1:
            batch.common_terms |= self._flags_of_one_hot(y)
        return batch

    def _flags_of_one_hot(self, y: torch.Tensor) -> dict[str, Statistic]:
        if (classes := y.shape[self.class_dim]) == 1 or y.numel() < _FEWEST_ONE_HOT * classes:
            return {}
        is_one_hot = (comparable(y).sum(self.class_dim) == 1).all()
        what = (
            "targets that look one-hot, but are read as binary "
            f"(give y.argmax({self.class_dim}), or flatten both sides if each score stands alone)"
        )
        return {"one_hot": Suspect(is_one_hot.expand(len(y)), what)}


class CalibrationError(Metric):
    """The gap between a classifier's confidence and its accuracy, by default the ECE, as a float.

    Samples are put into bins of equal width by their confidence. A bin's gap is the distance between its mean
    confidence and its accuracy. There are two forms of input:

    - Probabilities (N, classes, ...) with targets (N, ...) give the top-label error. The confidence is the
      probability of the best class, and the accuracy is how often that class is right.
    - Probabilities in the shape of the targets are binary. The confidence is the probability of class 1, and
      the accuracy is how often the target is 1. One-hot targets are read in this way too, so they get a
      warning.

    >>> metric = CalibrationError(n_bins=2)
    >>> metric.update(([0.25, 0.25, 0.75, 0.75], [0, 0, 1, 0]))
    >>> metric.compute()
    0.25

    Args:
        n_bins: The number of bins, at most 65,536. Bin k runs from ``k / n_bins`` up to, but not including,
            ``(k + 1) / n_bins``, both rounded to float32. So a confidence of 1 has a bin to itself, as in
            torchmetrics. The edges of torchmetrics may be one bit off these, so it may put a confidence that
            is exactly on an edge into another bin.
        norm: "l1" is the mean of the bins' gaps, weighted by their numbers of samples: the expected
            calibration error (ECE). "l2" is the root of that mean of their squares, and "max" is the largest
            gap.
        from_logits: The scores are logits, and go through a softmax, or a sigmoid if they are binary. That
            uses ``exp``, so the bits are identical only on one kind of device. Without it, a score outside 0
            to 1 is an error. It is never guessed from the values.
        ignore_index: Targets with this value are left out.
        class_dim: The dimension of the classes. With -1, scores have the shape (N, ..., classes), such as
            (batch, tokens, classes).
    """

    terms_are_per_sample = True

    def __init__(
        self,
        n_bins: int = 15,
        norm: str = "l1",
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        from_logits: bool = False,
        ignore_index: int | None = None,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        check_choice("norm", norm, ("l1", "l2", "max"))
        check_choice("from_logits", from_logits, (True, False))
        self._n_bins, self._norm = check_size("n_bins", n_bins, 1, _MOST_BINS, "15 is usual"), norm
        self.inputs = _Confidences(ignore_index=ignore_index, from_logits=from_logits, class_dim=class_dim)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: _ConfidenceBatch) -> Terms:
        confidence, size = batch.confidence.where(batch.counts, 0.0), self._n_bins + 1
        bins = _bins_of(confidence, self._n_bins)
        return {
            "confidences": SumByBin(confidence, bins, size),
            "outcomes": Histogram._of(bins.add(batch.came_true, alpha=size), (2, size), batch.counts),
        }

    def formula(self, total: Totals) -> Any:
        by_bin = zip(*total.outcomes.tolist(), total.confidences, strict=True)
        gaps = [(abs(true - confidence), false + true) for false, true, confidence in by_bin if false + true]
        if self._norm == "max":
            return max((gap / samples for gap, samples in gaps), default=0.0)
        if self._norm == "l1":
            return sum((gap for gap, _ in gaps), Fraction(0)) / total.count
        return square_root(sum((gap * gap / samples for gap, samples in gaps), Fraction(0)) / total.count)


def _bins_of(confidence: torch.Tensor, n_bins: int) -> torch.Tensor:
    """In float32, so that 0.7 is in the bin that starts there, whether it came as float32 or float64."""
    nearest_edge = (confidence * n_bins).round_()
    # CUDA rounds twice when it divides by a plain number.
    edges = nearest_edge / nearest_edge.new_full((1,), n_bins)
    return nearest_edge.long().add_(confidence.float() < edges.float(), alpha=-1)
