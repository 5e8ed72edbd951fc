"""Where instep's metrics meet ignite's. None of it reaches ignite.distributed, which torch-xla breaks."""

import operator
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from ignite.engine import Engine
from ignite.metrics import Metric as IgniteMetric
from ignite.metrics import MetricUsage
from ignite.metrics.metric import EpochWise

from ...common.arguments import check_callable, identity
from ...common.protocols import is_training
from ...distributed.data.coverage import warn_if_padded
from ...distributed.discovery import GroupLike, channel_of
from .identity import Identity
from .ignite_style import is_decorated
from .modes import keep_from_compiler, without_grad
from .overrides import is_users, overrides
from .saving import IGNITE_KEY, VERSION_KEY
from .state import State


def _derived(function: Callable[..., Any], *operands: Any, **named: Any) -> Any:
    return EngineMetric._function_of_metrics(function, *operands, **named)


def _arithmetic(function: Callable[..., Any], *operands: Any) -> Any:
    if any(isinstance(each, EngineMetric) and each._gives_interval for each in operands):
        raise TypeError(
            "Cannot do arithmetic on a Bootstrap's interval. Put that inside: Bootstrap(a - b), "
            "Bootstrap(100 * a)."
        )
    return _derived(function, *operands)


def _operator_pair(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (
        lambda self, other: _arithmetic(function, self, other),
        lambda self, other: _arithmetic(function, other, self),
    )


def _call_method(name: str, result: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(result, name)(*args, **kwargs)


class EngineMetric(IgniteMetric):
    """A true subclass of ignite's, as its MetricsLambda, RunningAverage and MetricGroup demand."""

    _metric_identity: Identity
    _rank_state: State
    _group: GroupLike = None
    _device = torch.device("cpu")
    _has_parts = False
    """It is made of other metrics, which hold its samples."""
    _exchanges_in_update = False
    """So it does that in its own name, also inside a composite."""
    _reads_columns = False
    """It is a wrapper or holds one, and so needs the whole of an engine's output."""
    _gives_interval = False
    _function_of_metrics: ClassVar[Any]
    """`MetricsLambda`, which arithmetic builds. Its module sets this, since importing it would be a cycle."""

    def __init__(
        self,
        output_transform: Callable[..., Any],
        device: Any,
        skip_unrolling: bool,
        metrics_result_mode: Any,
    ) -> None:
        check_callable("output_transform", output_transform)
        device = torch.device(device)
        is_xla = device.type == "xla"
        super().__init__(output_transform, "cpu" if is_xla else device, skip_unrolling, metrics_result_mode)
        if is_xla:
            # ignite refuses that device, so its reset has made any tensors on the host.
            self._device = device
            self.reset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        keep_from_compiler(cls)

    def attach(self, engine: Engine, name: str, usage: str | MetricUsage = EpochWise()) -> None:  # noqa: B008
        """Updates the metric with each output of the engine, and writes its result to the engine's metrics.

        Args:
            engine: The engine whose ``state.output`` has the batches.
            name: The result's key in ``engine.state.metrics``.
            usage: When to reset, update and compute: one of ignite's usages, such as ``BatchWise()``, or
                its name. By default the result covers one epoch.
        """
        self._stop_matching_by_line()
        super().attach(engine, name, usage)

    def started(self, engine: Engine) -> None:
        """The handler that resets the metric. In an evaluation, it warns of a sampler that pads."""
        # In training, padding does no harm.
        if not is_training(engine):
            warn_if_padded(engine.state.dataloader)
        self.reset()

    def iteration_completed(self, engine: Engine) -> None:
        """The handler that applies ``output_transform`` to the engine's output, and updates the metric."""
        if not is_users(type(self).update):
            self._take(engine.state.output)
        elif self._is_in_ignites_style():
            super().iteration_completed(engine)
        else:
            without_grad(self._take, engine.state.output)

    def completed(self, engine: Engine, name: str) -> None:
        """The handler that computes the result, and writes it to ``engine.state.metrics[name]``."""
        self._metric_identity.attached_as = name
        try:
            self._write_result(engine, name)
        finally:
            self._metric_identity.attached_as = None

    def _write_result(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)

    @abstractmethod
    def _has_terms(self) -> bool: ...

    def _keeps_state_itself(self) -> bool:
        """All of it is in attributes that a user's class has set."""
        return not (self._has_terms() or self._has_parts or self._exchanges_in_update)

    def _is_in_ignites_style(self) -> bool:
        """Its ``update`` expects a list of samples to arrive one by one."""
        update = type(self).update
        return is_users(update) and (self._keeps_state_itself() or is_decorated(update))

    def _stop_matching_by_line(self) -> None:
        self._metric_identity.is_matched_by_line = False

    def _take(self, output: Any) -> None:
        if self._output_transform is not identity:
            output = without_grad(self._output_transform, output)
        if type(output[0] if type(output) is tuple and output else output) in (torch.Tensor, float, int):
            self.update(output)
        else:
            for part in self._parts_of(output):
                self.update(part)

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
                f"{type(self).__name__} takes no dict. Let its output_transform pick one of {list(output)}."
            )
        if not all(key in output for key in keys):
            raise ValueError(
                f"{type(self).__name__} needs the keys {list(keys)}, but the output has {list(output)}"
            )
        return tuple(output[key] for key in keys)

    def _listed_attributes(self) -> Sequence[str]:
        return self._state_dict_all_req_keys

    def _state_dict_per_rank(self) -> "OrderedDict[str, Any]":
        """ignite's containers keep a state for each rank. Each gets that of all, which counts once."""
        return self.state_dict()

    def _load_state_dict_per_rank(self, state_dict: Mapping[str, Any]) -> None:
        if VERSION_KEY not in state_dict and not overrides(type(self), "load_state_dict"):
            state_dict = {IGNITE_KEY: [state_dict] * channel_of(self._group).size}
        self.load_state_dict(state_dict)

    __add__, __radd__ = _operator_pair(operator.add)
    __sub__, __rsub__ = _operator_pair(operator.sub)
    __mul__, __rmul__ = _operator_pair(operator.mul)
    __truediv__, __rtruediv__ = _operator_pair(operator.truediv)
    __floordiv__, __rfloordiv__ = _operator_pair(operator.floordiv)
    __mod__, __rmod__ = _operator_pair(operator.mod)
    __pow__, __rpow__ = _operator_pair(operator.pow)

    def __neg__(self) -> Any:
        return _arithmetic(operator.neg, self)

    def __abs__(self) -> Any:
        return _arithmetic(operator.abs, self)

    def __getitem__(self, index: Any) -> Any:
        return _derived(operator.getitem, self, index)

    # Indexing never runs out, so without this a loop over a metric would never end.
    __iter__ = None

    def __getattr__(self, attr: str) -> Any:
        """``metric.mean()`` is a metric of its own. Only a tensor's methods are, so typos still raise."""
        if attr.startswith("_") or not callable(getattr(torch.Tensor, attr, None)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attr!r}")
        return partial(_derived, partial(_call_method, attr), self)


keep_from_compiler(EngineMetric)


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, torch.Tensor) for item in value)
