"""An output transform for models that give scores for each token of a sequence."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ...common.arguments import check_callable, check_int, identity
from ..core.inputs import shapes_of
from ..core.tensors import unpack_pair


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
