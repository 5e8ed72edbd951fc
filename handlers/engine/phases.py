"""Makes the outcome independent of the order in which handlers were attached.

Within one event, the user's handlers and the metrics run first, in their own order. Then come the
handlers that stop the run, then those that save it, then those that report on it.
"""

import inspect
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from ignite.engine import Engine, Events

from . import internals


class Phase(IntEnum):
    SORT = -3
    CLEAR = -2
    RESTORE = -1
    USER = 0
    MEASURE = 1
    STOP = 2
    SAVE = 3
    REPORT = 4
    LAST = 5


Condition = Callable[[Engine], bool]


class _InPhase(internals.Wrapper):
    def __init__(self, handler: Callable[[Engine], Any], phase: Phase, only_if: Condition | None) -> None:
        super().__init__(handler)
        self._phase, self._only_if = phase, only_if

    def __call__(self, engine: Engine) -> None:
        if self._only_if is None or self._only_if(engine):
            self.handler(engine)


def add_in_phase(
    engine: Engine,
    event: Any,
    handler: Callable[[Engine], Any],
    phase: Phase,
    only_if: Condition | None = None,
) -> None:
    """Adds ``handler(engine)``. A callable handler object may state its phase in ``_phase`` instead."""
    engine.add_event_handler(event, _InPhase(handler, phase, only_if))
    keep_in_order(engine)


def keep_in_order(engine: Engine) -> None:
    """Sorts the handlers now, and again at the start of each run for those that are added later."""
    if not engine.has_event_handler(_sort_at_start, Events.STARTED):
        engine.add_event_handler(Events.STARTED, _InPhase(_sort_at_start, Phase.SORT, None))
    internals.sort_handlers(engine, _phase_of)


def owner_of(handler: Any) -> Any:
    """The object behind one of an engine's handlers, which may be filtered, in a phase, or a method."""
    handler = inspect.unwrap(handler)
    handler = handler.handler if isinstance(handler, _InPhase) else handler
    return handler.__self__ if inspect.ismethod(handler) else handler


def _sort_at_start(engine: Engine) -> None:
    internals.sort_rest_of_started(engine, _sort_at_start, _phase_of)
    internals.sort_handlers(engine, _phase_of)


def _phase_of(handler: Any) -> int:
    handler = inspect.unwrap(handler)
    if edge := internals.profiler_edge(handler):
        return edge * len(Phase)
    phase = inspect.getattr_static(handler, "_phase", None)
    return phase if isinstance(phase, Phase) else Phase.USER
