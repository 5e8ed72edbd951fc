"""Throughput."""

from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.engine.events import CallableEventWithFilter
from ignite.metrics import MetricUsage

from ..core.inputs import Batch, Inputs
from ..core.metric import Metric, Terms, Totals
from ..core.state import State
from ..exact import divide
from ..statistics import Count, Max
from .means import as_weight, weight_terms


@dataclass(frozen=True)
class _TimedCounts(Inputs):
    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        items, nanoseconds = output
        device = items.device if isinstance(items, torch.Tensor) else torch.device("cpu")
        return as_weight(items, device), as_weight(nanoseconds, device)


class Frequency(Metric):
    """Items per second: sum(n) / t, where each update gives its number of items n.

    The sum is over all ranks, and t is the longest time on any of them from ``reset`` to the last
    update. All ranks get the same result, but as a measure of time it differs from run to run.

    >>> engine = Engine(lambda engine, batch: len(batch))
    >>> Frequency().attach(engine, "words_per_second")
    >>> type(engine.run([["a", "cat"], ["sat"]]).metrics["words_per_second"])
    <class 'int'>
    """

    inputs = _TimedCounts()
    _unfit_for = ("BySlice",)
    required_output_keys = None

    def update(self, output: Any) -> None:
        super().update((output, perf_counter_ns() - self._started_at))

    def terms(self, batch: Batch) -> Terms:
        items, nanoseconds = batch.tensors
        # An update with no items is a rate of 0, so it is updates that are counted.
        return {**weight_terms(items.double()), "count": Count(len(items)), "nanoseconds": Max(nanoseconds)}

    def formula(self, total: Totals) -> Any:
        return divide(total.weight * 10**9, max(int(total.nanoseconds), 1))

    def attach(self, engine: Engine, name: str, event_name: Any = Events.ITERATION_COMPLETED) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Writes the rate since the start of the epoch, as an int. Ranks meet at each ``event_name``."""
        super().attach(engine, name, event_name)

    def detach(self, engine: Engine, usage: Any = Events.ITERATION_COMPLETED) -> None:
        super().detach(engine, usage)

    def is_attached(self, engine: Engine, usage: Any = Events.ITERATION_COMPLETED) -> bool:
        return super().is_attached(engine, usage)

    def started(self, engine: Engine) -> None:
        # Samples that a sampler repeats are work like any other, so there is no warning of them.
        self.reset()

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        engine.state.metrics[name] = int(engine.state.metrics[name])

    def _check_usage(self, usage: Any) -> MetricUsage:
        if isinstance(usage, CallableEventWithFilter):
            event: Any = usage
            return MetricUsage(Events.EPOCH_STARTED, event, Events.ITERATION_COMPLETED)
        return super()._check_usage(usage)

    def _start_from(self, state: State) -> None:
        super()._start_from(state)
        saved = state.snapshot(with_restored=True).values()
        self._started_at = perf_counter_ns() - int(saved.get("nanoseconds", 0))
