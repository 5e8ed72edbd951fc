"""The inputs of metrics that compare images."""

from dataclasses import dataclass
from typing import Any

import torch

from ...common.arguments import check_number
from ..core.inputs import PairBatch, Pairs, shapes_of


@dataclass(frozen=True)
class Images(Pairs):
    """``(y_pred, y)`` of one shape. With a ``kernel_size``, it is (N, channels, one size for each entry)."""

    kernel_size: tuple[int, ...] = ()

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        # Integers and floats are rarely on one scale.
        if y_pred.is_floating_point() != y.is_floating_point():
            raise TypeError(f"y_pred and y must both be floats or integers, got {y_pred.dtype} and {y.dtype}")
        if y_pred.shape != y.shape:
            raise ValueError(f"y_pred and y must have the same shape, got {shapes_of(*tensors)}")
        if self.kernel_size:
            if y.ndim != 2 + len(self.kernel_size):
                sizes = "H, W" if len(self.kernel_size) == 2 else "D, H, W"
                raise ValueError(f"y_pred and y must have the shape (N, C, {sizes}), got {shapes_of(y)}")
            if any(size <= kernel // 2 for size, kernel in zip(y.shape[2:], self.kernel_size, strict=True)):
                raise ValueError(
                    f"Images must be larger than half of kernel_size {self.kernel_size}, got {shapes_of(y)}"
                )
        return super().check(*tensors)

    def read(self, *tensors: torch.Tensor) -> PairBatch:
        return PairBatch(*tensors)


def check_scale(name: str, value: Any, *, inclusive: bool = False) -> float:
    """A number above 0. It may be a tensor, since a range often comes as images.max() - images.min()."""
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.numel() == 1
    return check_number(name, value.item() if is_scalar_tensor else value, 0, inclusive=inclusive)
