"""An exponential moving average."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric as IgniteMetric
from ignite.metrics import MetricUsage
from ignite.metrics.metric import RunningBatchWise, SingleEpochRunningBatchWise
from torch.utils._pytree import tree_map, tree_map_only

from ...common.arguments import check_int, check_number
from ...distributed.discovery import GroupLike
from ..core import results
from ..core import saving as saved
from ..core.metric import Device, Metric
from .running_sources import OutputMean, Window

_EVERY_STEP = RunningBatchWise()


class RunningAverage(Metric):
    """v = alpha * v + (1 - alpha) * x, from v = the first x. Each x is one step's value over all ranks.

    x is the result of ``src`` for that step, or else the mean of the output. Ranks count by their
    samples if the output is the pair ``(mean, batch_size)`` or is ``per_sample``, and otherwise equally.

    It depends on the order of the steps, so it is the same at any world size only if each step has
    the same samples, as with `train_loader`. Ranks meet in ``update`` and must take equally many
    steps, in which a batch may be empty. With ``group=local()`` nobody waits.

    >>> loss = RunningAverage(output_transform=lambda output: output, alpha=0.75, per_sample=True)
    >>> loss.update([1.0, 3.0])
    >>> loss.update([6.0])
    >>> loss.compute()
    3.0

    Args:
        src: A metric. It is reset after each value, so it cannot serve anything else.
        alpha: How much of v is kept at each step, above 0 and at most 1.
        output_transform: Picks the value out of the engine's output, if there is no ``src``.
        epoch_bound: Deprecated in ignite. True stands for the usage `SingleEpochRunningBatchWise`.
        per_sample: The output has a row for each sample. Otherwise each element is averaged apart.
        every: Meet and wait for the device only at the first step and at multiples of this. The k
            steps since the last meeting then give one x, and alpha ** k takes the place of alpha.
    """

    required_output_keys = None

    def __init__(
        self,
        src: IgniteMetric | None = None,
        alpha: float = 0.98,
        output_transform: Callable[..., Any] | None = None,
        epoch_bound: bool | None = None,
        device: Device | None = None,
        skip_unrolling: bool = False,
        *,
        per_sample: bool = False,
        every: int = 1,
        group: GroupLike = None,
    ) -> None:
        if check_number("alpha", alpha, 0, inclusive=False) > 1:
            raise ValueError(f"alpha must be at most 1, got {alpha}")
        self.src, self.alpha, self.epoch_bound = src, alpha, epoch_bound
        self._every = check_int("every", every, minimum=1)
        if src is None:
            if output_transform is None:
                raise ValueError("RunningAverage needs a metric as src, or an output_transform")
            src = OutputMean(output_transform, "cpu" if device is None else device, per_sample, group)
        elif not isinstance(src, IgniteMetric):
            raise TypeError(f"src must be a metric or None, got {src!r}")
        elif output_transform is not None or device is not None or per_sample:
            raise ValueError("output_transform, device and per_sample cannot be given together with src")
        if epoch_bound is not None:
            warnings.warn("epoch_bound is deprecated. Give attach a usage instead.", stacklevel=2)
        self._window = Window(src, group)
        source = self._window.source
        super().__init__(source._output_transform, source._device, skip_unrolling, group=self._window._group)

    def reset(self) -> None:
        self._window.reset()
        self._value: Any = None
        self._steps = self._steps_in_window = 0
        self._was_just_loaded = False

    def update(self, output: Any) -> None:
        """One step. The output goes to ``src``, or is None if that has been updated already."""
        if output is not None or self.src is None:
            self._window.source.update(output)
        self._step("")

    def compute(self) -> Any:
        """The average, or None before the first value. It needs no other rank."""
        return self._value

    def started(self, engine: Engine) -> None:
        if not (self._was_just_loaded and _is_resuming(engine)):
            self.reset()

    def iteration_completed(self, engine: Engine) -> None:
        if not self._feeds_source(engine):
            self._window.source.iteration_completed(engine)
        self._step(f" in epoch {engine.state.epoch}")

    def attach(self, engine: Engine, name: str, usage: str | MetricUsage = _EVERY_STEP) -> None:
        """Writes the average to ``engine.state.metrics[name]``, by default after every iteration."""
        usage = self._check_usage(usage)
        # src sees every iteration, also where a step of the average is a whole epoch.
        if self.src is not None and not self._feeds_source(engine):
            engine.add_event_handler(Events.ITERATION_COMPLETED, self.src.iteration_completed)
        super().attach(engine, name, usage)
        self._window._attached_as = name

    def detach(self, engine: Engine, usage: str | MetricUsage = _EVERY_STEP) -> None:
        if self._feeds_source(engine):
            engine.remove_event_handler(self._window.source.iteration_completed, Events.ITERATION_COMPLETED)
        super().detach(engine, usage)

    def is_attached(self, engine: Engine, usage: str | MetricUsage = _EVERY_STEP) -> bool:
        return super().is_attached(engine, usage)

    def state_dict(self) -> "OrderedDict[str, Any]":
        self._window.title = self._describe()
        return self._save(self._window.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._load(state_dict, self._window.load_state_dict)

    def _state_dict_per_rank(self) -> "OrderedDict[str, Any]":
        return self._save(self._window._state_dict_per_rank())

    def _load_state_dict_per_rank(self, state_dict: Mapping[str, Any]) -> None:
        self._load(state_dict, self._window._load_state_dict_per_rank)

    def _step(self, when: str) -> None:
        self._steps += 1
        self._steps_in_window += 1
        self._was_just_loaded = False
        if self._steps == 1 or self._steps % self._every == 0:
            # Ranks that take unequally many steps get an error, and not the mean of different steps.
            self._window.title = f"step {self._steps}{when} of {self._describe()}"
            self._take_window()

    def _take_window(self) -> None:
        kept = self.alpha**self._steps_in_window
        try:
            value = tree_map_only(torch.Tensor, torch.Tensor.double, self._window.compute())
        except NotComputableError as error:
            warnings.warn(f"RunningAverage leaves out step {self._steps}: {error}", RuntimeWarning, 4)
        else:
            if self._value is not None:
                value = tree_map(lambda old, new: old * kept + (1.0 - kept) * new, self._value, value)
            self._value, self.num_samples = value, self._window.num_samples
        self._window.reset()
        self._steps_in_window = 0

    def _feeds_source(self, engine: Engine) -> bool:
        return engine.has_event_handler(self._window.source.iteration_completed, Events.ITERATION_COMPLETED)

    def _check_usage(self, usage: str | MetricUsage) -> MetricUsage:
        if self.epoch_bound is None:
            return super()._check_usage(usage)
        return SingleEpochRunningBatchWise() if self.epoch_bound else _EVERY_STEP

    def _save(self, window: Any) -> "OrderedDict[str, Any]":
        content = {"value": self._value, "steps": [self._steps, self._steps_in_window], "window": window}
        return saved.save(type(self).__name__, self._configuration, content)

    def _load(self, state_dict: Mapping[str, Any], load_window: Callable[[Any], None]) -> None:
        content = saved.load(type(self).__name__, self._configuration, state_dict)
        load_window(content["window"])
        self._value = results.finish(content["value"], self._device)
        self._steps, self._steps_in_window = content["steps"]
        self._was_just_loaded = True


def _is_resuming(engine: Engine) -> bool:
    """Whether the run or the epoch that is starting had begun before."""
    state = engine.state
    if engine.last_event_name == Events.EPOCH_STARTED and state.epoch_length:
        return state.iteration % state.epoch_length != 0
    return state.iteration > 0
