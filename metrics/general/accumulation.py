"""Averages and totals of plain values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from ignite.exceptions import NotComputableError

from ...common.arguments import check_callable, identity
from ...distributed.data.repeats import current_repeats
from ...distributed.discovery import GroupLike, channel_of
from ..core.holding import WITHOUT_FLOAT64
from ..core.ignite_style import value_of
from ..core.inputs import Batch, Inputs
from ..core.metric import Device, Metric, Terms, Totals
from ..core.numbers import EXACT_INTEGERS, Numbers, as_float
from ..core.overrides import overrides
from ..core.own_samples import NOTHING, own_samples
from ..core.saving import is_ignites, is_one_ranks
from ..core.settings import own_total
from ..core.state import State
from ..core.tensors import rows_with_nan
from ..statistics import Count, Sum, Suspect
from ..transfers import to_device
from .means import as_value, quotients, shape_in_words


@dataclass(frozen=True)
class _Values(Inputs):
    """A number or a vector is one sample. A tensor of more dimensions has one in each row."""

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        values = as_value(output, "The output")
        return (values if values.ndim > 1 or not values.numel() else values[None],)

    def _unpack_lightly(self, output: Any) -> Numbers | tuple[torch.Tensor, ...]:
        return self.unpack(output) if (number := as_float(output)) is None else Numbers((number,))

    def check(self, *tensors: torch.Tensor) -> str:
        if not tensors[0].numel():
            raise ValueError(f"Each sample must have at least one element, got {tuple(tensors[0].shape)}")
        return shape_in_words(tensors[0].shape[1:])

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        return tensor.ndim > 1


class _MeanOfValues(Metric):
    inputs = _Values()
    _reads_tables = True
    terms_are_per_sample = True
    required_output_keys = None
    num_examples = own_total(lambda _, own: own.get("count", 0))


class Average(_MeanOfValues):
    """The mean of plain values, element by element, as a float64 tensor.

    A number or a 1-D tensor is one sample. A tensor of more dimensions has a sample in each row, so a batch
    with one number for each sample must have the shape (N, 1). A NaN affects only the element that it is in.

    >>> metric = Average()
    >>> metric.update(torch.tensor([[1.0, 10.0], [2.0, 20.0]]))
    >>> metric.update(torch.tensor([6.0, 60.0]))
    >>> metric.compute().tolist()
    [3.0, 30.0]

    The exact sums take 568 bytes for each element of a sample, which is 85 MB for an image of 3 x 224 x 224.

    Attributes:
        accumulator: The sum of this rank's samples.
        num_examples: The number of this rank's samples.
    """

    accumulator = own_total(lambda _, own: quotients(own.get("values", 0), 1))

    def terms(self, batch: Batch) -> Terms:
        (values,) = batch.tensors
        return {"values": Sum(values), "nan": Suspect(rows_with_nan(values), "samples with NaN")}

    def formula(self, total: Totals) -> Any:
        return quotients(total.values, total.count)


class GeometricAverage(_MeanOfValues):
    """The geometric mean of plain values, element by element.

    ::

        exp(mean(log x))

    It takes the inputs of `Average`, and as much memory. The result is a float, or a float64 tensor if a
    sample has several elements. A negative value gives NaN and a warning.

    >>> metric = GeometricAverage()
    >>> metric.update(torch.tensor([[2.0], [8.0]]))
    >>> round(metric.compute(), 12)
    4.0

    Attributes:
        accumulator: The sum of the logarithms of this rank's samples.
        num_examples: The number of this rank's samples.
    """

    accumulator = own_total(lambda _, own: quotients(own.get("logs", 0), 1))

    def terms(self, batch: Batch) -> Terms:
        logs = batch.tensors[0].double().log()
        return {"logs": Sum(logs), "nan": Suspect(rows_with_nan(logs), "samples that are negative or NaN")}

    def formula(self, total: Totals) -> Any:
        means = quotients(total.logs, total.count).exp()
        return means.item() if means.numel() == 1 else means


class VariableAccumulation(Metric):
    """Accumulates plain values with a function of yours, and gives ``(accumulator, number of samples)``.

    It takes the inputs of `Average`, and counts samples in the same way. The accumulator starts at 0, and
    each update sets it to ``op(accumulator, x)``.

    >>> metric = VariableAccumulation(lambda a, x: a + x * x)
    >>> metric.update(3)
    >>> metric.update(4)
    >>> metric.compute()
    (tensor(25., dtype=torch.float64), 2)

    Each rank has its own accumulator, and the result is their sum. On one rank any ``op`` works. The result
    is the same at any world size and batch size only if ``op`` adds, and does so without rounding. `Average`
    has no such limit. On XLA and MPS, ``update`` copies its input to the host, and so waits for the device.

    Args:
        op: Gets the accumulator and the new value, and returns the new accumulator. A tensor comes as a
            float64 copy.

    Attributes:
        accumulator: This rank's accumulator.
        num_examples: The number of this rank's samples.
    """

    _reads_tables = True
    required_output_keys = None

    def __init__(
        self,
        op: Callable[[Any, Any], Any],
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        check_callable("op", op)
        self._op = op
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def update(self, output: Any) -> None:
        state, kind = self._rank_state, type(output)
        is_number = kind is float or (kind is int and abs(output) <= EXACT_INTEGERS)
        if (is_number or kind is torch.Tensor) and state.awaits_compute and not current_repeats().is_here:
            value = output
        # op need not treat rows apart.
        elif (own := own_samples(output, self._group, has_rows=lambda _: False)) is NOTHING:
            return
        else:
            value, is_number = as_value(own, "The output"), isinstance(output, int | float)
            if own is output and value.numel():
                state.note_first(value.detach(), self._group)
        rows = 1
        if not is_number:
            if not value.numel():
                return
            output = self._as_operand(value.detach() if value.requires_grad else value)
            rows = value.shape[0] if value.ndim > 1 else 1
        if type(result := self._op(self.accumulator, output)) is not torch.Tensor:
            result = as_value(result, "The result of op", advice="")
        self.accumulator = result
        self.num_examples += rows
        state.awaits_compute = True

    def terms(self, batch: Batch) -> Terms:
        return {"accumulators": Sum(*batch.tensors), "count": Count(value_of(self, "num_examples"))}

    def formula(self, total: Totals) -> Any:
        return quotients(total.accumulators, 1), total.count

    def compute(self) -> Any:
        if self._is_only_term():
            return self._own_result()
        try:
            return super().compute()
        except NotComputableError:
            return quotients(0, 1).to(self._device), 0

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # op must see the saved total to go on from it, and it must count once.
        if channel_of(self._group).rank != 0 and not (is_one_ranks(state_dict) or is_ignites(state_dict)):
            self._start_from(State())

    def _as_operand(self, value: torch.Tensor) -> torch.Tensor:
        """A float64 copy, beside the accumulator. Whichever is on the host goes to the other."""
        accumulator = self.accumulator
        if not value.is_cpu and value.device.type in WITHOUT_FLOAT64:
            value = value.cpu()
        if isinstance(accumulator, torch.Tensor) and not (value.is_cpu and accumulator.is_cpu):
            if value.is_cpu:
                value = to_device(value, accumulator.device)
            else:
                self.accumulator = to_device(accumulator, value.device)
        return value.clone() if value.dtype is torch.float64 else value.double()

    def _is_only_term(self) -> bool:
        """Whether the sum over the ranks is one of this rank's accumulator alone."""
        if overrides(type(self), "terms") or overrides(type(self), "formula") or self._rank_state.merged:
            return False
        return type(self.num_examples) is int and self.num_examples > 0 and channel_of(self._group).size == 1

    def _own_result(self) -> tuple[torch.Tensor, int]:
        accumulator = as_value(self.accumulator, "accumulator", advice="").detach().cpu()
        self._rank_state.awaits_compute, self.num_samples = False, self.num_examples
        # An exact sum has only one zero and one NaN.
        total = (accumulator.double().contiguous() + 0.0).nan_to_num_(math.nan, math.inf, -math.inf)
        return total.to(self._device), self.num_examples

    def _start_from(self, state: State) -> None:
        saved = state.snapshot(with_restored=True).values()
        self.accumulator = quotients(saved.get("accumulators", 0), 1)
        self.num_examples: int = saved.get("count", 0)
        self._rank_state = State()

    def _own_state(self) -> State:
        """The accumulator, as it stands, is this rank's only term."""
        state = State()
        if value_of(self, "num_examples"):
            accumulator = as_value(value_of(self, "accumulator"), "accumulator", advice="")
            state.layout, state.mark = shape_in_words(accumulator.shape), self._rank_state.mark
            state.add(self.terms(Batch(accumulator.detach().cpu()[None])))
        return state
