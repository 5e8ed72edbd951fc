"""Where a running average gets each of its values from."""

import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from ignite.metrics import Metric as IgniteMetric

from ...distributed.data.repeats import current_repeats, noting_repeats
from ...distributed.discovery import GroupLike, channel_of, is_alone, lasting
from ...distributed.errors import MismatchError
from ..core.composite import Composite, common_group
from ..core.identity import name_the_cure
from ..core.inputs import Batch, Inputs
from ..core.metric import Metric, Terms, Totals
from ..core.numbers import EXACT_INTEGERS, as_float
from ..core.state import State
from ..core.tensors import as_batch, rows_with_nan
from ..statistics import Count, Sum, Suspect
from .means import as_value, as_weight, quotients, shape_in_words, times_weights, weight_terms

Number = tuple[float, int, bool]
"""A value, its weight, and whether it came as a tensor."""

_NUMBER = struct.Struct("<dq?")
# Between these no product with a weight overflows or is subnormal, so `times_weights` is exact too.
_SMALLEST, _LARGEST = 2.0**-900, 2.0**900


@dataclass(frozen=True)
class _WeightedValues(Inputs):
    """Gives rows of values, the weight of each, and whether they came as a tensor."""

    per_sample: bool

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        if self.per_sample:
            values = as_batch(output, "With per_sample=True, the output")
            weights = values.new_ones(len(values), dtype=torch.int64)
        else:
            output, batch_size = output if type(output) is tuple and len(output) == 2 else (output, 1)
            values = as_value(output, "The output")[None]
            weights = as_weight(batch_size, values.device)
        if not values.numel():
            return (weights[:0],)
        return values, weights, values.new_full((1,), isinstance(output, torch.Tensor), dtype=torch.bool)

    def check(self, *tensors: torch.Tensor) -> str:
        shape = tensors[0].shape[1:]
        return shape_in_words(shape) + (" (without per_sample=True)" if shape and not self.per_sample else "")

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        return self.per_sample


class OutputMean(Metric):
    """sum(value * weight) / sum(weight), as a tensor on the host if the values were tensors.

    Args:
        may_wait: Each update is followed by a result, so a value may as well be read from its device at once.

    Attributes:
        numbers: All its samples, for as long as they are ordinary numbers with whole weights. Their exact
            mean needs no statistics. With any other sample they become statistics after all.
    """

    required_output_keys = None

    def __init__(
        self, output_transform: Callable[..., Any], per_sample: bool, may_wait: bool, group: GroupLike
    ) -> None:
        self.inputs = _WeightedValues(per_sample)
        self._per_sample, self._may_wait = per_sample, may_wait
        super().__init__(output_transform, skip_unrolling=True, group=group)
        self._metric_identity.arguments = {"per_sample": repr(per_sample)}

    def update(self, output: Any) -> None:
        if self._rank_state.layout is None and not (self._per_sample or current_repeats().is_here):
            value, weight = output if type(output) is tuple and len(output) == 2 else (output, 1)
            if type(weight) is int and 0 < weight <= EXACT_INTEGERS:
                if is_tensor := type(value) is torch.Tensor:
                    if self._may_wait and not (value.is_cpu or value.ndim):
                        output = (value := value.detach().cpu()), weight
                    value = as_float(value)
                elif type(value) is not float:
                    value = as_float(value)
                if value is not None and (_SMALLEST < abs(value) < _LARGEST or value == 0):
                    self.numbers.append((value, weight, is_tensor))
                    return
        self._give_up_numbers()
        super().update(output)

    def numbers_of_all_ranks(self, tag: str) -> list[Number] | None:
        """None if some rank has other samples, or none. The ranks then meet in the merge with that tag."""
        try:
            own = b"".join([_NUMBER.pack(*number) for number in self.numbers])
            by_rank = channel_of(self._group).short_cut(tag, own)
        except MismatchError as error:
            name_the_cure(error)
            raise
        return None if by_rank is None else [*_NUMBER.iter_unpack(b"".join(by_rank))]

    def terms(self, batch: Batch) -> Terms:
        values, weights, were_tensors = batch.tensors
        products, errors = times_weights(values.double(), weights.double())
        return {
            **weight_terms(weights.double()),
            "values": Sum(torch.cat([products, errors])),
            "tensors": Count(were_tensors),
            "nan": Suspect(rows_with_nan(products), "values of NaN"),
        }

    def formula(self, total: Totals) -> Any:
        mean = quotients(total.values, total.weight)
        return mean if total.tensors or mean.ndim else mean.item()

    def _give_up_numbers(self) -> None:
        if numbers := self.numbers:
            self.numbers = []
            # They came before this rank's data ran out, if it has.
            with noting_repeats():
                for value, weight, is_tensor in numbers:
                    super().update((as_value(value, "A value") if is_tensor else value, weight))

    def _own_state(self) -> State:
        self._give_up_numbers()
        return self._rank_state

    def _awaits_compute(self) -> bool:
        return bool(self.numbers) or super()._awaits_compute()

    def _start_from(self, state: State) -> None:
        super()._start_from(state)
        self.numbers: list[Number] = []


def mean_of(numbers: Sequence[Number]) -> Number:
    """What `OutputMean.formula` gives for them, and their total weight."""
    if len(numbers) == 1:
        value, weight, is_tensor = numbers[0]
        # An exact sum has no -0.0.
        return value + 0.0, weight, is_tensor
    total, scale, weights, were_tensors = 0, 1, 0, False
    for value, weight, is_tensor in numbers:
        numerator, denominator = value.as_integer_ratio()
        # Both are powers of two.
        if denominator > scale:
            total, scale = total * (denominator // scale), denominator
        total += numerator * (scale // denominator) * weight
        weights, were_tensors = weights + weight, were_tensors or is_tensor
    return total / (scale * weights), weights, were_tensors


class Window(Composite):
    """The source's samples since the average last moved. They are merged in the average's name."""

    def __init__(self, source: IgniteMetric, group: GroupLike) -> None:
        self.source, self.title = source, ""
        if group is not None:
            for leaf in self._leaves():
                _put_in_group(leaf, group)
        super().__init__(group=common_group(self._leaves()))

    def reset(self) -> None:
        super().reset()
        for leaf in self._our_leaves():
            leaf._rank_state.reset_by = self._metric_identity.serial

    def compute(self) -> Any:
        source = self.source
        if not (isinstance(source, Metric) and source._has_terms() and is_alone(source._group)):
            return super().compute()
        # There is no exchange to name, and nothing to merge together.
        result = source.compute()
        self.num_samples = source.num_samples
        return result

    def warn_if_shared(self) -> None:
        """Whatever else resets the source also gives it samples, or takes some away."""
        for leaf in self._leaves_with_terms():
            state = leaf._rank_state
            is_loaded = state.restored or state.carried
            if not is_loaded and state.reset_by != self._metric_identity.serial:
                warnings.warn(
                    f"RunningAverage resets its {type(leaf).__name__} after each value, and so does "
                    "something else, which spoils the results of both. Give RunningAverage its own src.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _leaves_with_terms(self) -> list[Metric]:
        return [leaf for leaf in self._our_leaves() if leaf._has_terms()]

    def _parts(self) -> Sequence[IgniteMetric]:
        return [self.source]

    def _combine(self) -> Any:
        return self.source.compute()

    def _describe(self) -> str:
        return f"{self.title}{super()._describe().removeprefix('Window')}"


def _put_in_group(metric: IgniteMetric, group: GroupLike) -> None:
    name = type(metric).__name__
    if not isinstance(metric, Metric):
        raise ValueError(f"group cannot be given for ignite's {name}, which synchronises itself")
    if metric._group is not None and lasting(metric._group) is not lasting(group):
        raise ValueError(f"group was given twice. Give it to RunningAverage or to {name}.")
    metric._group = group
