"""Where instep's metrics meet ignite's. None of it reaches ignite.distributed, which torch-xla breaks."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric as IgniteMetric
from ignite.metrics import MetricUsage
from ignite.metrics.metric import EpochWise

from ...common.arguments import check_callable, identity
from ...distributed.data.padding import warn_if_padded


def _derived(function: Callable[..., Any], *operands: Any, **named: Any) -> Any:
    from .metrics_lambda import MetricsLambda

    return MetricsLambda(function, *operands, **named)


def _operator_pair(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda self, other: _derived(function, self, other), lambda self, other: _derived(
        function, other, self
    )


def _call_method(name: str, result: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(result, name)(*args, **kwargs)


class EngineMetric(IgniteMetric):
    """A true subclass of ignite's, as its MetricsLambda, RunningAverage and MetricGroup demand."""

    def __init__(
        self,
        output_transform: Callable[..., Any],
        device: Any,
        skip_unrolling: bool,
        metrics_result_mode: Any,
    ) -> None:
        check_callable("output_transform", output_transform)
        self._attached_as: str | None = None
        # ignite refuses an XLA device. Ours only says where results go.
        super().__init__(output_transform, "cpu", skip_unrolling, metrics_result_mode)
        self._device = torch.device(device)

    def attach(self, engine: Engine, name: str, usage: str | MetricUsage = EpochWise()) -> None:  # noqa: B008
        """Writes the result to ``engine.state.metrics[name]``, by default at the end of each epoch."""
        super().attach(engine, name, usage)

    def started(self, engine: Engine) -> None:
        # A run of one epoch is taken for an evaluation. In training, padding does no harm.
        if engine.state.max_epochs == 1:
            warn_if_padded(engine.state.dataloader)
        self.reset()

    def iteration_completed(self, engine: Engine) -> None:
        output = engine.state.output
        if self._output_transform is not identity:
            with torch.no_grad():
                output = self._output_transform(output)
        if type(output) is tuple and output and type(output[0]) is torch.Tensor:
            self.update(output)
        else:
            for part in self._parts_of(output):
                self.update(part)

    def completed(self, engine: Engine, name: str) -> None:
        self._attached_as = name
        try:
            super().completed(engine, name)
        finally:
            self._attached_as = None

    def _parts_of(self, output: Any) -> list[Any]:
        """The updates that an engine's output stands for."""
        if isinstance(output, Mapping):
            output = self._from_mapping(output)
        is_lists = (
            isinstance(output, tuple | list) and len(output) == 2 and all(map(_is_list_of_tensors, output))
        )
        # Lists of samples are one batch, unless the samples differ in shape, as images may.
        if is_lists and not self._skip_unrolling and any(len({t.shape for t in side}) > 1 for side in output):
            if len(output[0]) != len(output[1]):
                raise ValueError(f"y_pred has {len(output[0])} samples, but y has {len(output[1])}")
            return [(y_pred[None], y[None]) for y_pred, y in zip(*output, strict=True)]
        return [output]

    def _from_mapping(self, output: Mapping[str, Any]) -> Any:
        keys = self.required_output_keys
        if keys is None:
            raise TypeError(
                f"{type(self).__name__} takes no dict. output_transform can pick one of {list(output)}."
            )
        if not all(key in output for key in keys):
            raise ValueError(
                f"{type(self).__name__} needs the keys {list(keys)}, but the output has {list(output)}"
            )
        return tuple(output[key] for key in keys)

    __add__, __radd__ = _operator_pair(operator.add)
    __sub__, __rsub__ = _operator_pair(operator.sub)
    __mul__, __rmul__ = _operator_pair(operator.mul)
    __truediv__, __rtruediv__ = _operator_pair(operator.truediv)
    __floordiv__, __rfloordiv__ = _operator_pair(operator.floordiv)
    __mod__, __rmod__ = _operator_pair(operator.mod)
    __pow__, __rpow__ = _operator_pair(operator.pow)

    def __neg__(self) -> Any:
        return _derived(operator.neg, self)

    def __abs__(self) -> Any:
        return _derived(operator.abs, self)

    def __getitem__(self, index: Any) -> Any:
        return _derived(operator.getitem, self, index)

    # Indexing never runs out, so without this a loop over a metric would never end.
    __iter__ = None

    def __getattr__(self, attr: str) -> Any:
        """``metric.mean()`` is a metric of its own. Only a tensor's methods are, so typos still raise."""
        if attr.startswith("_") or not callable(getattr(torch.Tensor, attr, None)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attr!r}")
        return partial(_derived, partial(_call_method, attr), self)


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, torch.Tensor) for item in value)
