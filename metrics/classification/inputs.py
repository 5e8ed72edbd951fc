"""The inputs of classification metrics: binary, multiclass and multilabel, and the tokens of sequences."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...common.arguments import check_callable, check_int, identity
from ..core.inputs import shapes_of
from ..core.limits import cells_that_fit, check_size
from ..core.tensors import unpack_pair
from ..transfers import borrowed
from .class_dim import ByClass
from .labels import IdBatch, LabelBatch
from .scores import best_of, comparable
from .zeros_and_ones import checked, narrowed

_MANY_SCORES = 1 << 15
_LABELS_TO_NARROW = range(1 << 13, 1 << 16)


@dataclass(frozen=True)
class Labels(ByClass):
    """Scores (N, C, ...) with labels (N, ...), or zeros and ones of the same shape on both sides.

    With ``num_classes``, class ids take the place of the zeros and ones.
    """

    is_multilabel: bool = False
    ignore_index: int | None = None
    num_classes: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore_index is not None:
            check_int("ignore_index", self.ignore_index)
        if self.num_classes is not None:
            instead = "Number the classes from 0, without gaps"
            classes = check_size("num_classes", self.num_classes, 2, cells_that_fit(24), instead)
            object.__setattr__(self, "num_classes", classes)
            if self.is_multilabel:
                raise ValueError("num_classes is for class ids. Leave it out with is_multilabel=True.")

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
        if kind == "binary":
            return "binary labels" if self.num_classes is None else f"{self.num_classes} classes"
        classes = y_pred.shape[1 if best else self.class_dim]
        if self.num_classes not in (None, classes):
            expected = f"scores of shape {self.shape_of_scores(self.num_classes)} or class ids"
            raise ValueError(
                f"num_classes={self.num_classes} needs {expected}, but this batch has {classes} classes"
            )
        return f"{classes} {'labels' if self.is_multilabel else 'classes'}"

    def read(self, *tensors: torch.Tensor) -> LabelBatch:
        y_pred, y, *best = tensors
        if best:
            return LabelBatch(y_pred, y, *best, kind="multiclass", ignore_index=self.ignore_index)
        if (kind := self._kind(y_pred, y)) == "multiclass":
            scores = self.classes_second(y_pred)
            return LabelBatch(
                scores, y, *best_of(comparable(scores)), kind=kind, ignore_index=self.ignore_index
            )
        if self.num_classes is not None:
            return self._as_ids(self.num_classes, y_pred, y)
        sides = map(self.classes_second, tensors) if self.is_multilabel else tensors
        return checked(LabelBatch(*sides, kind=kind, ignore_index=self.ignore_index))

    def widened(self) -> "Labels":
        """Scores are read alike with and without ``num_classes``."""
        return self if self.num_classes is None else replace(self, num_classes=None)

    def _from_widened(self, batch: LabelBatch) -> LabelBatch:
        if (classes := self.num_classes) is None or batch.kind == "multiclass":
            return batch
        if classes not in batch.read_as_ids:
            batch.read_as_ids[classes] = self._as_ids(classes, *batch.tensors)
        return batch.read_as_ids[classes]

    def _as_ids(self, classes: int, *sides: torch.Tensor) -> IdBatch:
        return IdBatch(*sides, classes=classes, class_dim=self.class_dim, ignore_index=self.ignore_index)

    def _kind(self, y_pred: torch.Tensor, y: torch.Tensor) -> str:
        """By the shapes alone, so class ids are "binary"."""
        if self.is_multilabel:
            if y_pred.shape == y.shape and y.ndim > 1 and y.shape[self.class_dim] > 1:
                return "multilabel"
            expected = f"both have the shape {self.shape_of_scores('labels')}, with at least 2 labels"
            raise ValueError(f"y_pred and y must {expected}, got {shapes_of(y_pred, y)}")
        if y_pred.shape == y.shape:
            return "binary"
        if classes := self.classes_for(y_pred, y):
            return "binary" if classes == 1 else "multiclass"
        expected = f"have the shapes {self.shape_of_scores()} and (N, ...), or one shape if they are labels"
        raise self.wrong_shapes(expected, y_pred, y)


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
    """Builds an ``output_transform`` that makes each token of a sequence a sample.

    The transform takes scores of shape (N, length, classes) with targets (N, length). A metric's own
    ``class_dim=-1`` and ``ignore_index`` read the same input, and never wait for the device.

    >>> from instep.metrics import Accuracy
    >>> transform = Accuracy.get_sequence_transform(ignore_index=-1)
    >>> transform(([[[1, 9], [8, 2]]], [[1, -1]]))
    (tensor([[1, 9]]), tensor([1]))

    Args:
        ignore_index: Tokens whose target is this value, or one of these values, are dropped. They are dropped
            by a mask, which waits for the device.
        output_transform: Runs first, and returns ``(y_pred, y)``.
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
