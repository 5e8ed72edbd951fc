"""An exponential moving average."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric as IgniteMetric
from ignite.metrics import MetricUsage
from ignite.metrics.metric import RunningBatchWise, SingleEpochRunningBatchWise

from ...common.arguments import check_int, check_number
from ...common.nested import map_leaves, map_tensors
from ...distributed.discovery import GroupLike, is_alone
from ..core import results, saving
from ..core.metric import Device, Metric
from ..core.modes import without_grad
from ..core.overrides import overrides
from ..core.saved_attributes import ignites_state_at
from ..transfers import to_device
from .running_sources import OutputMean, Window, mean_of

_EVERY_STEP = RunningBatchWise()


class RunningAverage(Metric):
    """An exponential moving average of a metric or of the engine's output, such as the training loss.

    ::

        average = alpha * average + (1 - alpha) * x

    x is one step's value over all ranks, and the average starts at the first x. With ``src``, x is that
    metric's result for the step. Otherwise x is the mean of the output, which has one of three forms:

    - A number or a tensor. Every rank counts equally, and each element is averaged separately.
    - The pair ``(mean, batch_size)``. Ranks count by their samples, and a rank may have none.
    - With ``per_sample=True``, a row for each sample. Ranks count by their samples here too.

    The average of an output is a float, or a float64 tensor if it was given tensors.

    >>> loss = RunningAverage(output_transform=lambda output: output, alpha=0.75, per_sample=True)
    >>> loss.update([1.0, 3.0])
    >>> loss.update([6.0])
    >>> loss.compute()
    3.0

    The result depends on the order of the steps. It is the same at any world size only if each step has the
    same samples, as with `train_loader`, and if you give ``per_sample=True`` or a ``src``.

    ``update`` waits for the device and for the other ranks. So all ranks must take equally many steps, or
    else they get an error that names each rank's step. A step with a single number reads from the device
    once. With a ``src``, a vector or ``per_sample=True`` it costs a whole ``compute``, so use ``every`` if
    steps are fast.

    Args:
        src: The metric to average. It is reset after each value, so it cannot also be attached by itself or
            serve a second average. A warning says if something else has reset it.
        alpha: How much of the average is kept at each step, above 0 and at most 1.
        output_transform: Picks the value out of the engine's output. Give either this or ``src``.
        epoch_bound: Deprecated in ignite. True stands for the usage ``SingleEpochRunningBatchWise``.
        per_sample: The output has a row for each sample.
        every: Communicates, and waits for the device, only at the first step and at each multiple of this.
            The k steps since the last time are pooled into one x, and ``alpha ** k`` takes the place of
            ``alpha``. Steps after the last multiple are not in the value yet.
        group: The ranks to average over, which is passed on to ``src``. ``local()`` gives this rank's own
            average, for a live display. Then no rank waits, and ranks may take unequally many steps.
    """

    required_output_keys = None
    _exchanges_in_update = True
    _around_step: Sequence[str] = ()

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
            src = OutputMean(output_transform, per_sample, self._every == 1, group)
        elif not isinstance(src, IgniteMetric):
            raise TypeError(f"src must be a metric or None, got {src!r}")
        elif output_transform is not None or device is not None or per_sample:
            raise ValueError("output_transform, device and per_sample cannot be given together with src")
        if epoch_bound is not None:
            warnings.warn("epoch_bound is deprecated. Give attach a usage instead.", stacklevel=2)
        self._window = Window(src, group)
        source = self._window.source
        place: Any = source._device if device is None else device
        super().__init__(source._output_transform, place, skip_unrolling, group=self._window._group)

    def reset(self) -> None:
        self._window.reset()
        self._value: Any = None
        self._steps = self._steps_in_window = 0
        self._was_just_loaded = self._was_alone = False

    def update(self, output: Any) -> None:
        """Takes one step. The output goes to ``src``. Give None if ``src`` has been updated already."""
        if output is not None or self.src is None:
            self._window.source.update(output)
        self._step(None)
        self._rank_state.awaits_compute = True

    def compute(self) -> Any:
        """Returns the average, or None before the first value. It does not communicate."""
        self._rank_state.awaits_compute = False
        # The mean of the output is averaged on the host, where the engine's metrics want it too.
        if type(value := self._value) is torch.Tensor and self.src is None:
            return to_device(value, self._device)
        return value

    def started(self, engine: Engine) -> None:
        if not (self._was_just_loaded and _is_resuming(engine)):
            self.reset()

    def iteration_completed(self, engine: Engine) -> None:
        has_own_update = overrides(type(self), "update")
        if not (has_own_update if self.src is None else self._feeds_source(engine)):
            self._window.source.iteration_completed(engine)
        if not has_own_update:
            self._step(engine.state.epoch)
        elif self.src is None:
            without_grad(self.update, without_grad(self._output_transform, engine.state.output))
        else:
            without_grad(self.update, None)

    def attach(self, engine: Engine, name: str, usage: str | MetricUsage = _EVERY_STEP) -> None:
        """Writes the average to ``engine.state.metrics[name]``, by default after every iteration."""
        usage = self._check_usage(usage)
        # src sees every iteration, also where a step of the average is a whole epoch.
        if self.src is not None and not self._feeds_source(engine):
            engine.add_event_handler(Events.ITERATION_COMPLETED, self.src.iteration_completed)
        super().attach(engine, name, usage)
        self._window._metric_identity.attached_as = name
        self._window._stop_matching_by_line()

    def detach(self, engine: Engine, usage: str | MetricUsage = _EVERY_STEP) -> None:
        if self._feeds_source(engine):
            engine.remove_event_handler(self._window.source.iteration_completed, Events.ITERATION_COMPLETED)
        super().detach(engine, usage)

    def is_attached(self, engine: Engine, usage: str | MetricUsage = _EVERY_STEP) -> bool:
        return super().is_attached(engine, usage)

    def state_dict(self) -> "OrderedDict[str, Any]":
        self._window.title = self._describe()
        steps = [self._steps, self._steps_in_window]
        return self._pack({"value": self._value, "steps": steps, "window": self._window.state_dict()})

    def _write_result(self, engine: Engine, name: str) -> None:
        if self.src is not None or overrides(type(self), "compute"):
            super()._write_result(engine, name)
            return
        self._rank_state.awaits_compute, value = False, self._value
        is_single = isinstance(value, torch.Tensor) and not value.ndim
        engine.state.metrics[name] = value.item() if is_single else value

    def _load_content(self, state_dict: Mapping[str, Any]) -> None:
        content = state_dict["content"]
        self._window.load_state_dict(content["window"])
        self._go_on_from(content["value"], *content["steps"])

    def _load_ignites(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        """The value is alike on all ranks. ``src`` has samples only if a step was under way."""
        if "_value" not in by_rank[0]:
            raise ValueError(f"No RunningAverage saved this state. Its keys are {list(by_rank[0])}.")
        if (by_rank[0].get("src") is None) != (self.src is None):
            raise ValueError("Of this RunningAverage and the saved one, only one has a src")
        self._window.reset()
        if self.src is not None and saving.has_samples([each["src"] for each in by_rank]):
            self.src.load_state_dict(ignites_state_at(("src",), by_rank))
        value = map_tensors(torch.Tensor.double, by_rank[0]["_value"])
        self._go_on_from(value, steps=int(value is not None), steps_in_window=0)

    def _go_on_from(self, value: Any, steps: int, steps_in_window: int) -> None:
        self._value = results.finish(value, self._window.source._device)
        self._steps, self._steps_in_window = steps, steps_in_window
        self._was_just_loaded = True

    def _listed_attributes(self) -> Sequence[str]:
        return [name for name in super()._listed_attributes() if name not in ("_value", "src")]

    def _prepare_merge(self, other: Any) -> NoReturn:
        raise TypeError("RunningAverage depends on the order of its steps, so it cannot merge")

    def _step(self, epoch: int | None) -> None:
        self._steps = steps = self._steps + 1
        self._steps_in_window = steps_in_window = self._steps_in_window + 1
        self._was_just_loaded = False
        if steps > 1 and steps % self._every:
            return
        source, kept = self._window.source, self.alpha**steps_in_window
        numbers = own = source.numbers if type(source) is OutputMean else []
        # The first step looks the ranks up in full, which warns of a job that has not been joined.
        if not (own and self._was_alone and is_alone(source._group)):
            # Ranks that take unequally many steps get an error, and not the mean of different steps.
            step = f"step {steps}" if epoch is None else f"step {steps} in epoch {epoch}"
            numbers = own and source.numbers_of_all_ranks(self._tag_of(step))
            self._was_alone = len(numbers or ()) == len(own)
            if not numbers:
                self._window.title = f"{step} of {self._describe()}"
        if numbers:
            mean, self.num_samples, is_tensor = mean_of(numbers)
            self._value = _moved_by_number(self._value, mean, is_tensor, kept)
            own.clear()
        else:
            self._take_window(kept)
        self._steps_in_window = 0

    def _tag_of(self, step: str) -> str:
        """That of the window's ``compute``. Spelling it all out anew would take as long as the exchange."""
        if not self._around_step:
            self._window.title = f"\0 of {self._describe()}"
            self._around_step = self._window._tag("compute").split("\0", 1)
        return step.join(self._around_step)

    def _stop_matching_by_line(self) -> None:
        super()._stop_matching_by_line()
        self._around_step = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_around_step": ()}

    def _take_window(self, kept: float) -> None:
        self._window.warn_if_shared()
        try:
            value = map_tensors(torch.Tensor.double, self._window.compute())
        except NotComputableError as error:
            warnings.warn(f"RunningAverage leaves out step {self._steps}: {error}", RuntimeWarning, 4)
        else:
            self._value, self.num_samples = _moved(self._value, value, kept), self._window.num_samples
        self._window.reset()

    def _feeds_source(self, engine: Engine) -> bool:
        return engine.has_event_handler(self._window.source.iteration_completed, Events.ITERATION_COMPLETED)

    def _check_usage(self, usage: str | MetricUsage) -> MetricUsage:
        if self.epoch_bound is None:
            return super()._check_usage(usage)
        return SingleEpochRunningBatchWise() if self.epoch_bound else _EVERY_STEP


def _moved(average: Any, value: Any, kept: float) -> Any:
    if average is None:
        return value
    return map_leaves(lambda old, new: old * kept + (1.0 - kept) * new, average, value)


def _moved_by_number(average: Any, value: float, is_tensor: bool, kept: float) -> Any:
    """As `_moved`, in Python's arithmetic, which has the bits of torch's in a fraction of the time."""
    if type(average) is float and not is_tensor:
        return average * kept + (1.0 - kept) * value
    if type(average) is torch.Tensor and average.is_cpu and not average.ndim and is_tensor:
        return _as_tensor(average.item() * float(kept) + float(1.0 - kept) * value)
    return _moved(average, _as_tensor(value) if is_tensor else value, kept)


def _as_tensor(value: float) -> torch.Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def _is_resuming(engine: Engine) -> bool:
    """Whether the run or the epoch that is starting had begun before."""
    state = engine.state
    if engine.last_event_name == Events.EPOCH_STARTED and state.epoch_length:
        return state.iteration % state.epoch_length != 0
    return state.iteration > 0
