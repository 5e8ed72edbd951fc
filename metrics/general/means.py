"""What the means of plain values have in common: Average, Loss and RunningAverage."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..core.tensors import PICK_IT_OUT, as_tensor, describe
from ..exact import Exact, divide, product_parts, to_float
from ..statistics import Count, Invalid, Statistic, Sum
from ..statistics.sums import rounded_quotients
from ..transfers import to_device


def as_value(output: Any, name: str, advice: str = PICK_IT_OUT) -> torch.Tensor:
    """A number or a tensor. A tuple is more likely a model's whole output than a vector."""
    if isinstance(output, list | tuple):
        raise TypeError(f"{name} must be a number or a tensor, got {describe(output)}. {advice}".rstrip())
    return as_tensor(output, name)


def as_weight(count: Any, device: torch.device) -> torch.Tensor:
    """A batch size as a tensor of one element. One that is on the device already is not waited for."""
    if isinstance(count, int):
        return torch.full((1,), count, dtype=torch.int64, device=device)
    weight = as_tensor(count, "The batch size")
    if weight.numel() != 1:
        raise ValueError(f"The batch size must be one number, got {describe(weight)}")
    return to_device(weight.reshape(1), device)


def weight_terms(weights: torch.Tensor) -> dict[str, Statistic]:
    is_valid = weights.isfinite() & (weights >= 0)
    return {
        "weight": Sum(weights),
        "count": Count(weights.ceil().long()),
        "bad_weight": Invalid(~is_valid, "batch sizes that are negative or not finite", weights),
    }


def times_weights(means: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row times its weight, as two parts whose sum is exact."""
    weights = weights.reshape(-1, *[1] * (means.ndim - 1))
    # The mean of a batch in which nothing counted is NaN, and means nothing.
    return product_parts(torch.where(weights == 0, 0.0, means), weights)


def quotients(sums: Any, divisor: Exact) -> torch.Tensor:
    """A `Sum` of any shape over one number, each element rounded once. A count also divides its table."""
    if isinstance(sums, np.ndarray):
        return torch.tensor(rounded_quotients(sums, int(divisor)), device="cpu")

    def rounded(part: Any) -> Any:
        return list(map(rounded, part)) if isinstance(part, list) else to_float(divide(part, divisor))

    return torch.tensor(rounded(sums), dtype=torch.float64, device="cpu")


def shape_in_words(shape: Sequence[int]) -> str:
    return f"values of shape {tuple(shape)}" if shape else "single numbers"
