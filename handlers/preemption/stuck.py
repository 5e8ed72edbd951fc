"""Tells a Ctrl-C that is meant to end a stuck run from one that merely came twice."""

import threading
import time

from ignite.engine import Engine, Events

from ...distributed.exchange.long_work import is_long_work_under_way
from ..engine import internals
from ..engine.run import Run

_SECONDS_WITHOUT_A_STEP = 2.0


class InterruptCount:
    """Built on the thread that runs the engine. It looks only when a signal comes, so steps pay nothing."""

    def __init__(self, engine: Engine) -> None:
        self._thread = threading.get_ident()
        self._steps = dict.fromkeys([engine, *(each.engine for each in Run.of(engine).evaluators)], 0)
        self._counted_at: float | None = None

    def finds_it_stuck(self) -> bool:
        """For each SIGINT. The count begins at the first, and again at one that follows a finished step."""
        running = (engine for engine, _ in internals.running_engines(self._thread))
        earlier, self._steps = self._steps, {each: _finished_steps(each) for each in (*self._steps, *running)}
        # An evaluator's count goes back to 0 as it starts again.
        has_stepped = any(steps not in (0, earlier.get(engine)) for engine, steps in self._steps.items())
        if self._counted_at is None or has_stepped:
            self._counted_at = time.monotonic()
            return False
        return time.monotonic() - self._counted_at >= _SECONDS_WITHOUT_A_STEP and not is_long_work_under_way()


def _finished_steps(engine: Engine) -> int:
    """The engine counts a step as it starts. Events that are not ignite's are mostly fired by the step."""
    event = engine.last_event_name
    is_in_step = event is Events.ITERATION_STARTED or not isinstance(event, Events)
    return max(engine.state.iteration - is_in_step, 0)
