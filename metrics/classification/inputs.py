"""The inputs of classification metrics: binary, multiclass and multilabel, and the tokens of sequences."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...common.arguments import check_callable, check_int, identity
from ..core.inputs import Batch, Inputs, shapes_of
from ..core.tensors import unpack_pair
from ..statistics import Count, Histogram, Invalid, NaNs, Statistic
from .scores import best_of, comparable

_MANY_SCORES = 1 << 15


class LabelBatch(Batch):
    """Predicted and true labels as int64, with a row for each position of each sample.

    Attributes:
        kind: "binary", "multiclass" or "multilabel". Multilabel rows have a column for each label.
        classes: Their number, which is 2 for binary inputs.
        predicted, target: The labels. Where `counts` is false they may hold anything.
        y: The targets in the same rows, but in the dtype they came in.
    """

    def __init__(self, *tensors: torch.Tensor, kind: str, ignore_index: int | None) -> None:
        y_pred, y, *best = map(comparable, tensors)
        super().__init__(y_pred, y)
        self.kind, self.classes = kind, 2 if kind == "binary" else y_pred.shape[1]
        if kind == "multiclass":
            self._best, self.predicted = map(self._in_rows, best or best_of(y_pred))
        else:
            self._best = self._in_rows(y_pred)
            self.predicted = self._best.long()
        self.y = self._in_rows(y)
        self.target = self.y.long()
        self._wanted = None if ignore_index is None else self.target != ignore_index

    @cached_property
    def counts(self) -> torch.Tensor:
        """Which labels are neither ignored, out of range nor NaN."""
        return self._if_wanted(~(self.bad_target | self.nan))

    @cached_property
    def wrong(self) -> torch.Tensor:
        """Which of the labels that count were predicted wrongly."""
        return (self.predicted != self.target) & self.counts

    @cached_property
    def nan(self) -> torch.Tensor:
        return self._best.isnan()

    @cached_property
    def bad_target(self) -> torch.Tensor:
        outside = self.target.clamp(0, self.classes - 1 if self.kind == "multiclass" else 1) != self.target
        return outside | (self.target != self.y) if self.y.is_floating_point() else outside

    @cached_property
    def outcomes(self) -> Statistic:
        """Hits, misses and false alarms, with a column per class. Binary inputs have class 1 only."""
        if self.kind != "multiclass":
            return Count(self.outcome_masks.view(len(self.target), 3, -1))
        # A right prediction is a hit. A wrong one is a miss for its target, and a false alarm for itself.
        right = self.counts ^ self.wrong
        parts = [(self.target, right), (self.target, self.wrong), (self.predicted, self.wrong)]
        return Histogram._stacked(parts, self.classes)

    @cached_property
    def outcome_masks(self) -> torch.Tensor:
        """For zeros and ones: which are hits, misses and false alarms, along dimension 1."""
        predicted, actual = (self.predicted == 1) & self.counts, (self.target == 1) & self.counts
        return torch.stack([predicted & actual, actual & ~predicted, predicted & ~actual], dim=1)

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        expected = f"outside 0 to {self.classes - 1}" if self.kind == "multiclass" else "other than 0 and 1"
        terms = {
            "count": Count(len(self.target) if self._wanted is None else self.any_in_row(self._wanted)),
            "nan": NaNs(self.any_in_row(self._if_wanted(self.nan)), "predictions of NaN"),
            "bad_target": Invalid(self._if_wanted(self.bad_target), f"targets {expected}", self.y),
        }
        if self.kind != "multiclass":
            bad = self._if_wanted((self._best != 0) & (self._best != 1) & ~self.nan)
            terms["bad_prediction"] = Invalid(bad, f"{self.kind} predictions {expected}", self._best)
        return terms

    def any_in_row(self, mask: torch.Tensor) -> torch.Tensor:
        return mask.any(dim=1) if self.kind == "multilabel" else mask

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

    def __post_init__(self) -> None:
        if self.ignore_index is not None:
            check_int("ignore_index", self.ignore_index)

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        """Many scores would fill the feed at once, so only each row's best and its index are held.

        An empty tensor then stands in for the scores, to carry the number of classes.
        """
        y_pred, y = unpack_pair(output, self.takes_extras, takes_single=True)
        if y_pred.numel() < _MANY_SCORES or self.is_multilabel or not _are_plain_scores(y_pred, y):
            return y_pred, y
        return y_pred.new_empty((*y_pred.shape, 0)), y, *best_of(comparable(y_pred.detach()))

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y, *best = tensors
        kind = "multiclass" if best else self._kind(y_pred, y)
        if 0 in y.shape:
            raise ValueError(f"Each sample must have at least one label, got {shapes_of(y_pred, y)}")
        return (
            "binary labels"
            if kind == "binary"
            else f"{y_pred.shape[1]} {'labels' if self.is_multilabel else 'classes'}"
        )

    def read(self, *tensors: torch.Tensor) -> LabelBatch:
        y_pred, y, *best = tensors
        kind = "multiclass" if best else self._kind(y_pred, y)
        return LabelBatch(*tensors, kind=kind, ignore_index=self.ignore_index)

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


def _are_plain_scores(y_pred: torch.Tensor, y: torch.Tensor) -> bool:
    """Dense floats (N, classes) with labels (N,), on a device where torch says how ties break."""
    is_dense = y_pred.is_floating_point() and y_pred.layout == torch.strided
    fits = y_pred.ndim == 2 and y_pred.shape[1] > 1 and y.shape == y_pred.shape[:1]
    return is_dense and fits and (y_pred.is_cpu or y_pred.is_cuda)


def get_sequence_transform(
    ignore_index: int | Iterable[int] | None = None, output_transform: Callable[..., Any] = identity
) -> Callable[[Any], tuple[torch.Tensor, torch.Tensor]]:
    """Makes each token a sample, from scores (N, length, classes) and labels (N, length).

    >>> from instep.metrics import Accuracy
    >>> transform = Accuracy.get_sequence_transform(ignore_index=-1)
    >>> transform(([[[1, 9], [8, 2]]], [[1, -1]]))
    (tensor([[1, 9]]), tensor([1]))

    Args:
        ignore_index: Tokens with these labels are dropped. Dropping waits for the device, which the
            metric's own ``ignore_index`` does not.
        output_transform: Runs first, and gives the pair.
    """
    check_callable("output_transform", output_transform)
    if ignore_index is None:
        return _TokensAsSamples((), output_transform)
    ignored = ignore_index if isinstance(ignore_index, Iterable) else [ignore_index]
    labels = ignored.tolist() if isinstance(ignored, torch.Tensor) else ignored
    return _TokensAsSamples(tuple(check_int("ignore_index", label) for label in labels), output_transform)


@dataclass(frozen=True)
class _TokensAsSamples:
    """Equal arguments give equal transforms, which a `MetricGroup` runs once for all its members."""

    ignored: tuple[int, ...]
    output_transform: Callable[..., Any]
    _regroups_rows = True
    """Tells a wrapper so, since by chance there may be as many tokens as sequences."""

    def __call__(self, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
        y_pred, y = unpack_pair(self.output_transform(output))
        if y_pred.ndim != 3 or y_pred.shape[:2] != y.shape:
            raise ValueError(
                "y_pred and y must have the shapes (N, length, classes) and (N, length), "
                f"got {shapes_of(y_pred, y)}"
            )
        y_pred, y = y_pred.flatten(0, 1), y.flatten()
        if not self.ignored:
            return y_pred, y
        kept = torch.stack([y.long() != label for label in self.ignored]).all(0)
        return y_pred[kept], y[kept]
