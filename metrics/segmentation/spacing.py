"""The size of a voxel: the same for all images, or a column with each image's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...common.arguments import check_number
from ...common.columns import read_column
from ..core.inputs import shapes_of
from ..core.tensors import as_batch, split_pair
from .inputs import Spaced

SpacingColumn = str | Callable[[Any], Any]
Spacing = float | Sequence[float] | np.ndarray | torch.Tensor | SpacingColumn | None


def is_column(spacing: Any) -> bool:
    """An int is a size, and never an index into the output."""
    return isinstance(spacing, str) or callable(spacing)


def check_sizes(spacing: Any) -> tuple[float, ...]:
    """One for all axes, or one for each."""
    spacing = spacing.tolist() if isinstance(spacing, np.ndarray | torch.Tensor) else spacing
    if not isinstance(spacing, list | tuple):
        return (_check_size(1 if spacing is None else spacing),)
    if len(spacing) not in (2, 3) or any(np.ndim(size) for size in spacing):
        raise ValueError(
            f"spacing must be a number, or one for each of 2 or 3 axes, got {spacing!r:.80}. "
            "For each image's own, give a key of the output or a function of it."
        )
    return tuple(_check_size(size.item() if torch.is_tensor(size) else size) for size in spacing)


@dataclass(frozen=True)
class WithSpacing:
    """An ``output_transform`` that reads the column first, while the output is whole."""

    transform: Callable[..., Any]
    column: SpacingColumn

    def __call__(self, output: Any) -> Spaced:
        return with_spacing(self.transform(output), self.column, output)


def with_spacing(pair: Any, column: SpacingColumn, output: Any) -> Spaced:
    y_pred, y = split_pair(pair, takes_extras=True)
    values = read_column("spacing", column, output)
    # Collating tuples gives a tensor for each axis, which could pass for one for each image.
    if torch.is_tensor(y) and isinstance(values, list | tuple) and any(map(torch.is_tensor, values)):
        raise TypeError(
            "spacing gave a list of tensors for a batch. Those may be its images, or the axes of collated "
            "tuples. Let the data set give arrays, or stack them to (images, axes)."
        )
    sizes = as_batch(values, "spacing")
    # A flat list could be one size for each axis, where a batch has as many images as axes.
    if sizes.ndim != 2 and len(sizes):
        raise ValueError(
            f"spacing must give a row for each image, (images, axes) or (images, 1), got {shapes_of(sizes)}"
        )
    return Spaced(y_pred, y, sizes)


def _check_size(size: Any) -> float:
    if (checked := check_number("spacing", size, 0, inclusive=False)) == math.inf:
        raise ValueError("spacing must be finite, got inf")
    return checked
