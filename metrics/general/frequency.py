"""Throughput."""

from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.engine.events import CallableEventWithFilter
from ignite.metrics import MetricUsage

from ...distributed.data.repeats import current_repeats
from ...distributed.discovery import channel_of, is_alone
from ..core.inputs import Batch, Inputs
from ..core.metric import Metric, Terms, Totals
from ..core.numbers import EXACT_INTEGERS, Numbers, columns_of
from ..core.overrides import overrides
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
    """The throughput of all ranks together, in items per second.

    Each update gives the number of items in its batch, such as samples or tokens. The result is their sum
    over all ranks, divided by the longest time that any rank took from ``reset`` to its last update. All
    ranks get the same result, but it measures time, so it differs from run to run.

    ``compute`` returns a float, and an attached metric writes an int to ``engine.state.metrics``.

    >>> engine = Engine(lambda engine, batch: len(batch))
    >>> Frequency().attach(engine, "words_per_second")
    >>> type(engine.run([["a", "cat"], ["sat"]]).metrics["words_per_second"])
    <class 'int'>
    """

    inputs = _TimedCounts()
    _unfit_for = ("BySlice",)
    required_output_keys = None

    def update(self, output: Any) -> None:
        if type(output) is torch.Tensor and output.is_cpu and not (output.ndim or output.is_floating_point()):
            output = output.item()
        # Whole numbers add up without rounding, and so need no statistics until ranks merge.
        if type(output) is int and 0 <= output <= self._room and not current_repeats().is_here:
            self._room -= output
            self._updates += 1
            self._updated_at = perf_counter_ns()
            self._rank_state.awaits_compute = True
        else:
            super().update((output, perf_counter_ns() - self._started_at))

    def compute(self) -> Any:
        has_only_tally = self._updates and self._rank_state.is_blank and not overrides(type(self), "formula")
        # The first result looks the ranks up in full, which warns of a job that has not been joined.
        has_others = not is_alone(self._group) if self.num_samples else channel_of(self._group).size > 1
        if has_others or not has_only_tally:
            return super().compute()
        self._rank_state.awaits_compute, self.num_samples = False, self._updates
        return (EXACT_INTEGERS - self._room) * 10**9 / max(self._updated_at - self._started_at, 1)

    def terms(self, batch: Batch) -> Terms:
        items, nanoseconds = batch.tensors
        # An update with no items is a rate of 0, so it is updates that are counted.
        return {**weight_terms(items.double()), "count": Count(len(items)), "nanoseconds": Max(nanoseconds)}

    def formula(self, total: Totals) -> Any:
        return divide(total.weight * 10**9, max(int(total.nanoseconds), 1))

    def attach(self, engine: Engine, name: str, event_name: Any = Events.ITERATION_COMPLETED) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Writes the rate since the start of the epoch to ``engine.state.metrics[name]``, as an int.

        Args:
            engine: The engine whose output gives the number of items.
            name: The key of the result.
            event_name: When to write it. The ranks communicate each time, so for fast steps give a filter
                such as ``Events.ITERATION_COMPLETED(every=50)``.
        """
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

    def _own_state(self) -> State:
        if self._updates:
            tally = Numbers((EXACT_INTEGERS - self._room, self._updated_at - self._started_at))
            with torch.inference_mode():
                batch = Batch(*columns_of([tally]))
                terms = {**batch.common_terms, **self.terms(batch), "count": Count(self._updates)}
                self._rank_state.add(terms)
            self._rank_state.layout, self._room, self._updates = "", EXACT_INTEGERS, 0
        return self._rank_state

    def _start_from(self, state: State) -> None:
        super()._start_from(state)
        # How many more items the tally takes. A user's terms see each update.
        self._room = -1 if overrides(type(self), "terms") else EXACT_INTEGERS
        self._updates = self._updated_at = 0
        saved = state.snapshot(with_restored=True).values()
        self._started_at = perf_counter_ns() - int(saved.get("nanoseconds", 0))
