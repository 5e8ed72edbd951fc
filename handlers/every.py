"""An event filter by the clock.

A rank cannot go by its own clock, since all must run a handler at the same event. So the ranks compare
their clocks now and then, and each time they also agree on the number of events until the next time.
"""

import math
import time

from ignite.engine import Engine, Events

from ..common.arguments import check_number
from ..distributed.discovery import GroupLike, channel_of, local
from .engine import internals
from .engine.lockstep import gather_at_event
from .engine.phases import Phase, add_in_phase
from .engine.polling import LONGEST_STRIDE
from .engine.reporting import is_alone
from .engine.run import Role, Run

_EVENTS_OF_ALL_RANKS = (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED)


class Every:
    """An event filter that lets an event through at intervals of wall-clock time, at one step on all ranks.

    Use it to save or validate every so many minutes: ``Events.ITERATION_COMPLETED(Every(minutes=30))``.
    Since all ranks let the same events through, it is safe for `Checkpoint`, `Validation` and any other
    handler that communicates.

    The time counts from the start of the run, also of a resumed run, and then from the end of the event that
    was last let through. So a long validation does not use up the next interval. Handlers that share one
    ``Every`` on one event run at the same steps. Each event and each engine has its own timer.

    The ranks compare their clocks at the step at which the time should be up, and at least every 100 steps.
    They do not communicate in between. If steps suddenly become much slower, the event comes up to 100 steps
    late.

    Every rank must have the filter, unless it has ``group=local()``. In two cases it goes by the rank's own
    clock and never communicates: as the event of a reporting handler such as `TensorBoard`, and at the steps
    of an evaluator, whose number differs between ranks.

    Example:
        >>> trainer, steps = Engine(lambda engine, batch: time.sleep(0.3 * (batch == 3))), []
        >>> event = Events.ITERATION_COMPLETED(Every(seconds=0.25))
        >>> _ = trainer.add_event_handler(event, lambda: steps.append(trainer.state.iteration))
        >>> _ = trainer.run(range(1, 4))
        >>> steps[-1]
        3

    Args:
        seconds: The interval's seconds. The three units are added up, and the sum must be above 0.
        minutes: Its minutes.
        hours: Its hours.
        group: The ranks that must agree, by default all.
    """

    def __init__(
        self, seconds: float = 0, minutes: float = 0, hours: float = 0, *, group: GroupLike = None
    ) -> None:
        self._seconds = (
            check_number("seconds", seconds, 0)
            + 60 * check_number("minutes", minutes, 0)
            + 3600 * check_number("hours", hours, 0)
        )
        if not 0 < self._seconds < math.inf:
            raise ValueError(f"Every needs a finite time above 0, such as minutes=30, got {self._seconds} s")
        self._group = group

    def __call__(self, engine: Engine, count: int) -> bool:
        run, event, alone = Run.of(engine), internals.event_being_fired(engine), is_alone()
        if (timer := run.timers.get((self, event, alone))) is None:
            # An evaluator's ranks need not have equally many batches.
            is_own = alone or (event not in _EVENTS_OF_ALL_RANKS and run.role is Role.EVALUATOR)
            timer = _Timer(self, local() if is_own else self._group, internals.seconds_running(engine))
            run.timers[self, event, alone] = timer
            if event is not None:
                add_in_phase(engine, event, timer.event_has_ended, Phase.LAST)
        return timer.is_due(engine, run.starts, count)

    def __repr__(self) -> str:
        return f"Every(seconds={self._seconds:g})"


class _Timer:
    """One `Every` on one event of one engine."""

    def __init__(self, every: Every, group: GroupLike, seconds_passed: float) -> None:
        self._name, self._seconds, self._group = repr(every), every._seconds, group
        self._started_at = self._checked_at = time.monotonic() - seconds_passed
        self._run: int | None = None
        self._count: int | None = None
        self._events = self._events_at_check = self._next_check = 0
        self._is_due = False

    def is_due(self, engine: Engine, run: int, count: int) -> bool:
        """All handlers of one event get the answer that the first got."""
        if run != self._run:
            # After an exception, the ranks' counts may differ.
            self._run, self._count = run, None
            self._events = self._events_at_check = self._next_check = 0
        if count != self._count:
            self._count, self._events = count, self._events + 1
            self._is_due = self._events >= self._next_check and self._check(engine)
        return self._is_due

    def event_has_ended(self, engine: Engine) -> None:
        """Or else a validation that takes longer than the interval would follow every step."""
        if self._is_due:
            self._started_at = self._checked_at = time.monotonic()
            self._is_due = False

    def _check(self, engine: Engine) -> bool:
        channel, now = channel_of(self._group), time.monotonic()
        reports = [(self._started_at + self._seconds - now, 1, 1)]
        if channel.size > 1:
            left = reports[0][0]
            own = (left, self._events_in(left, now), self._events_in(self._seconds, now))
            reports = gather_at_event(engine, channel, self._name, own)
        left, until_due, in_whole_interval = map(min, zip(*reports, strict=True))
        self._next_check = self._events + (until_due if left > 0 else in_whole_interval)
        self._events_at_check, self._checked_at = self._events, now
        if left <= 0:
            self._started_at = now
        return left <= 0

    def _events_in(self, seconds: float, now: float) -> int:
        """At this rank's latest pace. It stays low early in a run, since few events may mislead."""
        pace = max(now - self._checked_at, 1e-9) / (self._events - self._events_at_check)
        return max(1, math.ceil(min(seconds / pace, 2 * self._events, LONGEST_STRIDE)))
