"""Where a running average gets each of its values from."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from ignite.metrics import Metric as IgniteMetric

from ...distributed.discovery import GroupLike, lasting
from ..core.composite import Composite, common_group
from ..core.inputs import Batch, Inputs
from ..core.metric import Device, Metric, Terms, Totals
from ..core.tensors import as_batch, rows_with_nan
from ..statistics import Count, Sum, Suspect
from .means import as_value, as_weight, quotients, shape_in_words, times_weights, weight_terms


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
    """sum(value * weight) / sum(weight), as a tensor if the values were tensors."""

    required_output_keys = None

    def __init__(
        self, output_transform: Callable[..., Any], device: Device, per_sample: bool, group: GroupLike
    ) -> None:
        self.inputs = _WeightedValues(per_sample)
        super().__init__(output_transform, device, skip_unrolling=True, group=group)
        self._metric_identity.arguments = {"per_sample": repr(per_sample)}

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
