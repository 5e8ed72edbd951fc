"""Makes the outcome independent of the order in which handlers were attached.

Within one event, the user's handlers and the metrics run first, in their own order. Then come the
handlers that stop the run, then those that save it, then those that report on it.
"""

import inspect
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from ignite.engine import Engine, Events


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


class _InPhase:
    def __init__(self, handler: Callable[[Engine], Any], phase: Phase) -> None:
        self._handler, self._phase = handler, phase
        # What ignite looks at when it is asked to find or remove a handler.
        self._parent = lambda: handler
        # The name under which ignite's profilers list it.
        self.__qualname__ = getattr(handler, "__qualname__", type(handler).__name__)

    def __call__(self, engine: Engine) -> None:
        self._handler(engine)


def add_in_phase(engine: Engine, event: Any, handler: Callable[[Engine], Any], phase: Phase) -> None:
    """Adds ``handler(engine)``. A callable handler object states its phase in ``_phase`` instead."""
    engine.add_event_handler(event, _InPhase(handler, phase))
    keep_in_order(engine)


def keep_in_order(engine: Engine) -> None:
    """Sorts the handlers now, and again at the start of each run for those that are added later."""
    if not engine.has_event_handler(_sort_at_start, Events.STARTED):
        engine.add_event_handler(Events.STARTED, _InPhase(_sort_at_start, Phase.SORT))
    _sort(engine)


def owner_of(handler: Any) -> Any:
    """The object behind one of an engine's handlers, which may be filtered, in a phase, or a method."""
    handler = inspect.unwrap(handler)
    handler = handler._handler if isinstance(handler, _InPhase) else handler
    return handler.__self__ if inspect.ismethod(handler) else handler


def _sort_at_start(engine: Engine) -> None:
    # The engine is walking this list, so only what it has not reached can be put in order.
    walked = engine._event_handlers[Events.STARTED]
    rest = 1 + [owner_of(entry[0]) is _sort_at_start for entry in walked].index(True)
    walked[rest:] = _sorted(walked[rest:])
    _sort(engine)


def _sort(engine: Engine) -> None:
    # New lists, since the engine may be walking one of the old ones.
    for event, entries in engine._event_handlers.items():
        engine._event_handlers[event] = _sorted(entries)


def _sorted(entries: list[Any]) -> list[Any]:
    return sorted(entries, key=lambda entry: _phase_of(entry[0]))


def _phase_of(handler: Any) -> int:
    handler = inspect.unwrap(handler)
    # ignite's profiler times an event from its first handler to its last.
    if inspect.ismethod(handler) and handler.__qualname__.startswith("BasicTimeProfiler._as_"):
        return min(Phase) - 1 if "_as_first_" in handler.__qualname__ else max(Phase) + 1
    phase = inspect.getattr_static(handler, "_phase", None)
    return phase if isinstance(phase, Phase) else Phase.USER
