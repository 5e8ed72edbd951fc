"""What a metric accepts, and how its ``terms`` sees it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..exact import product_parts
from ..kernels import terms
from ..kernels.rows import Term
from ..row_sums import each_term, sum_in_blocks
from ..statistics import Count, NaNs, Statistic, Sum
from ..statistics.flags import NOWHERE
from ..statistics.sums_of_terms import sum_of
from .overrides import overrides
from .tensors import may_hold_nan, rows_with_nan, unpack_pair


class Batch:
    """The samples that `Metric.terms` gets, as `Inputs.read` has made them.

    The members of a `MetricGroup` get the same object. So in a subclass, make whatever several metrics need
    a cached property, and never change one of its tensors in place.

    Attributes:
        tensors: The tensors that it was built from, each with a row for each sample.
    """

    def __init__(self, *tensors: torch.Tensor) -> None:
        self.tensors = tensors

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        """The statistics that every metric of this batch keeps: "count", and any flags for bad values."""
        return {"count": Count(len(self.tensors[0]))}


@dataclass(frozen=True)
class Inputs:
    """Says what a metric's ``update`` accepts, and turns that into the `Batch` that its ``terms`` gets.

    There are three steps: `unpack`, `check` and `read`. Override any of them in a subclass, and set the
    metric's class attribute ``inputs`` to an instance. Members of a `MetricGroup` whose inputs are equal
    share all three steps. To get that speed for a subclass with settings, make it a frozen dataclass with
    the settings as its fields. Their values must be hashable, so use tuples and not lists.

    Attributes:
        takes_extras: Whether entries after ``(y_pred, y)`` are ignored. Otherwise they are an error. It
            makes no difference to the batches, so it does not count for equality.
    """

    takes_extras: bool = field(default=False, kw_only=True, compare=False)

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        """Returns the tensors in an output, each with a row for each sample. It runs at every update.

        The tensors of several updates may be concatenated along their first dimension before `read`.
        """
        return unpack_pair(output, self.takes_extras)

    def check(self, *tensors: torch.Tensor) -> str:
        """Raises if shapes or dtypes are wrong. It runs whenever they change, and must not look at values.

        Returns:
            In words, what must stay the same in all batches and on all ranks, such as "10 classes".
        """
        return ""

    def read(self, *tensors: torch.Tensor) -> Batch:
        """Returns the batch for ``terms``. The tensors may hold the rows of several updates."""
        return Batch(*tensors)

    def widened(self) -> "Inputs":
        """Returns inputs that differ from these only by a looser `check`, so a group can share batches."""
        return self

    def _from_widened(self, batch: Any) -> Batch:
        """What `read` would have given, from the batch that `widened` has read."""
        return batch

    def _cure_for_layout(self, *tensors: torch.Tensor) -> str:
        """Follows the error for a batch whose layout is not the metric's."""
        return ""

    def _samples_at_a_time(self, *tensors: torch.Tensor) -> int | None:
        """How many samples of a batch to read at once, if the temporaries of all could be too large."""
        return None

    def _unpack_lightly(self, output: Any) -> Any:
        """For instep's own terms alone. It may give narrower or reduced tensors, or `Numbers`."""
        return self.unpack(output)

    def _quickest_unpack(self) -> Callable[[Any], Any]:
        """`_unpack_lightly`, if there is one and it does not pass over a user's `unpack`."""
        has_own = type(self)._unpack_lightly is not Inputs._unpack_lightly
        return self._unpack_lightly if has_own and not overrides(type(self), "unpack") else self.unpack

    def _unpack_rows(self, output: Any) -> tuple[torch.Tensor, ...]:
        """For a wrapper, which needs a row for each sample in every tensor."""
        return self.unpack(output)

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        """Whether ranks may each take some rows of it. A user's `unpack` may have the samples anywhere."""
        return not overrides(type(self), "unpack")


class PairBatch(Batch):
    """Predictions and targets of one shape, in float64. It is what `Metric.terms` gets by default."""

    _may_hold_nan = True

    @cached_property
    def y_pred(self) -> torch.Tensor:
        """The predictions, with a row for each sample."""
        return self.tensors[0].double()

    @cached_property
    def y(self) -> torch.Tensor:
        """The targets, in the shape of the predictions."""
        return self.tensors[1].double()

    @cached_property
    def error(self) -> torch.Tensor:
        """``y - y_pred``, element by element."""
        return self.y - self.y_pred

    @cached_property
    def squared_errors(self) -> torch.Tensor:
        """For each sample, the sum of (y - y_pred)² over its elements."""
        return self._sums_of(terms.squared_error_in_place)

    @cached_property
    def sum_of_squared_errors(self) -> Sum:
        """The `Sum` of `squared_errors`, ready to be returned from ``terms``."""
        return (
            self._sum_of(terms.squared_error, self.tensors) if self._has_scalars else Sum(self.squared_errors)
        )

    @cached_property
    def moments_of_y(self) -> dict[str, Statistic]:
        """The exact sums of the targets and of their squares, as the terms "y" and "y_squared"."""
        return self._moments("y", self._sides[1])

    def sum_of_products(self, a: torch.Tensor, b: torch.Tensor) -> Sum:
        """The sum of a * b with no product rounded, where each of the two is `y` or `y_pred`."""
        return Sum(a * b) if self._products_fit else Sum(*product_parts(a, b))

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        """The number of samples as "count", and the samples that hold NaN as "nan"."""
        y_pred, y = self.tensors
        is_suspect = self._may_hold_nan and (may_hold_nan(y_pred) or may_hold_nan(y))
        nan = rows_with_nan(y_pred) | rows_with_nan(y) if is_suspect else NOWHERE
        return {"count": Count(y.shape[0]), "nan": NaNs(nan)}

    @property
    def _has_scalars(self) -> bool:
        return self.tensors[1].ndim == 1

    @property
    def _products_fit(self) -> bool:
        """In float64, without rounding."""
        return all(each.is_floating_point() and each.element_size() <= 4 for each in self.tensors)

    @property
    def _sides(self) -> tuple[torch.Tensor, ...]:
        """`y_pred` and `y`, which need no copies in float64 unless a subclass has its own."""
        return self.tensors if type(self) is PairBatch else (self.y_pred, self.y)

    def _moments(self, name: str, side: torch.Tensor) -> dict[str, Statistic]:
        squares = self._products([terms.square, terms.square_remainder], side)
        return {name: sum_of([terms.itself], side), f"{name}_squared": squares}

    def _products(self, parts: list[Term], *factors: torch.Tensor) -> Sum:
        return sum_of(parts[:1] if self._products_fit else parts, *factors)

    # A NaN in the inputs would show in the results of these, which saves a pass over the inputs.

    def _sum_of(self, term: Term, sides: tuple[torch.Tensor, ...] | None = None) -> Sum:
        """Where each sample is one number."""
        total = sum_of([term], *(sides := sides or self._sides))
        self._may_hold_nan &= sides is not self.tensors or not total._is_surely_finite()
        return total

    def _values_of(self, term: Term) -> torch.Tensor:
        """Where each sample is one number."""
        values = each_term(term, *(sides := self._sides))
        self._may_hold_nan &= sides is not self.tensors or may_hold_nan(values)
        return values

    def _sums_of(self, term: Term, *constants: float, length: int | None = None) -> torch.Tensor:
        """Over each sample, or over each ``length`` of its elements."""
        y_pred, y = self.tensors
        length = length or math.prod(y.shape[1:])
        if y.shape[1:] != (length,):
            y_pred, y = y_pred.reshape(-1, length), y.reshape(-1, length)
        return sum_in_blocks(term, y_pred, y, *constants)

    def _total_of(self, values: torch.Tensor) -> Sum:
        """For values that are NaN wherever an input is."""
        total = Sum(values)
        self._may_hold_nan &= not total._is_surely_finite()
        return total


@dataclass(frozen=True)
class Pairs(Inputs):
    """The default inputs: ``(y_pred, y)`` with equally many rows, and equally many numbers in each row.

    ``terms`` gets a `PairBatch`. If each sample is one number, its tensors have the shape (N,), even if
    they came as (N, 1).
    """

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
        shape = y.shape[:1] if y.numel() == y.shape[0] else y_pred.shape
        return PairBatch(_shaped(y_pred, shape), _shaped(y, shape))


@dataclass(frozen=True)
class Vectors(Pairs):
    """Inputs ``(y_pred, y)`` of the shape (N, D, ...). Unlike `Pairs`, it keeps a shape of (N, 1)."""

    def check(self, *tensors: torch.Tensor) -> str:
        if min(tensor.ndim for tensor in tensors) < 2:
            raise ValueError(f"y_pred and y must have the shape (N, D, ...), got {shapes_of(*tensors)}")
        return super().check(*tensors)

    def read(self, *tensors: torch.Tensor) -> PairBatch:
        y_pred, y = tensors
        return PairBatch(y_pred, _shaped(y, y_pred.shape))


def shapes_of(*tensors: torch.Tensor) -> str:
    """Returns the shapes as text for an error message, such as "(4, 3) and (4,)"."""
    return " and ".join(str(tuple(tensor.shape)) for tensor in tensors)


def _shaped(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def _sizes(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape[1:] if size != 1]
