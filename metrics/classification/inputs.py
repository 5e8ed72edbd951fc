"""The inputs of classification metrics: binary, multiclass and multilabel, and the tokens of sequences."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ...common.arguments import check_callable, check_int, identity
from ..core.inputs import Inputs, shapes_of
from ..core.tensors import unpack_pair
from ..transfers import borrowed
from .labels import LabelBatch
from .scores import best_of, comparable
from .zeros_and_ones import checked, narrowed

_MANY_SCORES = 1 << 15
_LABELS_TO_NARROW = range(1 << 13, 1 << 16)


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
        if y_pred.numel() < _MANY_SCORES or self.is_multilabel or not are_many_plain_scores(y_pred, y):
            return y_pred, y
        return y_pred.new_empty((*y_pred.shape, 0)), y, *best_of(comparable(borrowed(y_pred.detach())))

    def _unpack_lightly(self, output: Any) -> tuple[torch.Tensor, ...]:
        """Zeros and ones become bytes where that lets the feed hold many more batches."""
        tensors = self.unpack(output)
        if tensors[0].numel() in _LABELS_TO_NARROW and tensors[0].shape == tensors[1].shape:
            return tuple(narrowed(borrowed(each)) for each in tensors)
        return tensors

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
        if not best and (kind := self._kind(y_pred, y)) != "multiclass":
            return checked(LabelBatch(y_pred, y, kind=kind, ignore_index=self.ignore_index))
        best = best or best_of(comparable(y_pred))
        return LabelBatch(y_pred, y, *best, kind="multiclass", ignore_index=self.ignore_index)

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


def are_many_plain_scores(y_pred: torch.Tensor, y: torch.Tensor) -> bool:
    """Dense floats (N, classes) with labels (N,), on a device where torch says how ties break."""
    if y_pred.numel() < _MANY_SCORES:
        return False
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
