"""What a metric accepts, and how its ``terms`` sees it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..exact import product_parts
from ..kernels import terms
from ..row_sums import sum_in_blocks
from ..statistics import Count, NaNs, Statistic, Sum
from .overrides import overrides
from .tensors import may_hold_nan, rows_with_nan, unpack_pair


class Batch:
    """Some samples, as ``terms`` gets them. The members of a `MetricGroup` get the same object.

    So whatever several metrics need is a cached property. None of them may change a tensor in place.
    """

    def __init__(self, *tensors: torch.Tensor) -> None:
        self.tensors = tensors

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        """Kept for every metric that reads this batch: "count", and flags for bad values."""
        return {"count": Count(len(self.tensors[0]))}


@dataclass(frozen=True)
class Inputs:
    """The three steps from an output to a `Batch`. Metrics whose inputs are equal share all three.

    Attributes:
        takes_extras: Entries after ``(y_pred, y)`` are passed over, and not refused. Batches are the same
            either way, so it does not count for equality.
    """

    takes_extras: bool = field(default=False, kw_only=True, compare=False)

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        """Runs at every update. Gives tensors that may be concatenated along their first dimension."""
        return unpack_pair(output, self.takes_extras)

    def check(self, *tensors: torch.Tensor) -> str:
        """Raises if shapes or dtypes are wrong. Runs whenever they change, and never looks at values.

        Returns in words what must stay the same in all batches and on all ranks, such as "10 classes".
        """
        return ""

    def read(self, *tensors: torch.Tensor) -> Batch:
        """Runs when the updates held so far are folded into the statistics."""
        return Batch(*tensors)

    def widened(self) -> "Inputs":
        """Inputs that differ from these at most by a looser `check`, and so can share their batches."""
        return self

    def _unpack_rows(self, output: Any) -> tuple[torch.Tensor, ...]:
        """For a wrapper, which needs a row for each sample in every tensor."""
        return self.unpack(output)

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        """Whether ranks may each take some rows of it. A user's `unpack` may have the samples anywhere."""
        return not overrides(type(self), "unpack")


class PairBatch(Batch):
    """Predictions and targets of one shape, in float64."""

    _may_hold_nan = True

    @cached_property
    def y_pred(self) -> torch.Tensor:
        return self.tensors[0].double()

    @cached_property
    def y(self) -> torch.Tensor:
        return self.tensors[1].double()

    @cached_property
    def error(self) -> torch.Tensor:
        """y - y_pred"""
        return self.y - self.y_pred

    @cached_property
    def squared_errors(self) -> torch.Tensor:
        """For each sample, the sum of (y - y_pred)² over its elements."""
        return self._sums_of(terms.squared_error)

    @cached_property
    def sum_of_squared_errors(self) -> Sum:
        return Sum(self.squared_errors)

    @cached_property
    def moments_of_y(self) -> dict[str, Statistic]:
        return {"y": Sum(self.y), "y_squared": self.sum_of_products(self.y, self.y)}

    def sum_of_products(self, a: torch.Tensor, b: torch.Tensor) -> Sum:
        """The sum of a * b with no product rounded, where each of the two is `y` or `y_pred`."""
        fits_float64 = all(t.is_floating_point() and t.element_size() <= 4 for t in self.tensors)
        return Sum(a * b) if fits_float64 else Sum(*product_parts(a, b))

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        y_pred, y = self.tensors
        if self._may_hold_nan and (may_hold_nan(y_pred) or may_hold_nan(y)):
            nan = rows_with_nan(y_pred) | rows_with_nan(y)
        else:
            nan = y.new_zeros(len(y), dtype=torch.bool)
        return {"count": Count(len(y)), "nan": NaNs(nan)}

    def _sums_of(
        self, term: Callable[..., Any], *constants: float, length: int | None = None
    ) -> torch.Tensor:
        """Of one of `terms`, over each sample, or over each ``length`` of its elements."""
        y_pred, y = self.tensors
        shape = (-1, length or math.prod(y.shape[1:]))
        sums = sum_in_blocks(term, y_pred.reshape(shape), y.reshape(shape), *constants)
        # A NaN would show in its sum, which saves a pass over large inputs.
        self._may_hold_nan = may_hold_nan(sums)
        return sums


@dataclass(frozen=True)
class Pairs(Inputs):
    """``(y_pred, y)`` with equally many rows, and equally many numbers in each. The default."""

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        y_pred, y = unpack_pair(output, self.takes_extras)
        # Only y still shows that a squeezed prediction is one sample.
        if y_pred.ndim < y.ndim and y.shape[0] == 1 != y_pred.shape[0] and _sizes(y_pred[None]) == _sizes(y):
            return y_pred.reshape(y.shape), y
        return y_pred, y

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        # One side may be the other flattened. The same sizes in another order are a mistake.
        is_flat = min(y_pred.ndim, y.ndim) <= 2
        if (
            len(y_pred) != len(y)
            or y_pred.numel() != y.numel()
            or not (is_flat or _sizes(y_pred) == _sizes(y))
        ):
            raise ValueError(f"y_pred and y must have the same shape, got {shapes_of(*tensors)}")
        if 0 in y.shape[1:]:
            raise ValueError(f"Each sample must have at least one element, got {shapes_of(*tensors)}")
        return ""

    def read(self, *tensors: torch.Tensor) -> PairBatch:
        y_pred, y = tensors
        # With one number for each sample, a metric need not care whether it came as (N,) or (N, 1).
        shape = (len(y),) if y.numel() == len(y) else y_pred.shape
        return PairBatch(y_pred.reshape(shape), y.reshape(shape))


@dataclass(frozen=True)
class Vectors(Pairs):
    """``(y_pred, y)`` of shape (N, D, ...). Unlike `Pairs`, it keeps a shape of (N, 1)."""

    def check(self, *tensors: torch.Tensor) -> str:
        if min(tensor.ndim for tensor in tensors) < 2:
            raise ValueError(f"y_pred and y must have the shape (N, D, ...), got {shapes_of(*tensors)}")
        return super().check(*tensors)

    def read(self, *tensors: torch.Tensor) -> PairBatch:
        y_pred, y = tensors
        return PairBatch(y_pred, y.reshape(y_pred.shape))


def shapes_of(*tensors: torch.Tensor) -> str:
    return " and ".join(str(tuple(tensor.shape)) for tensor in tensors)


def _sizes(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape[1:] if size != 1]
