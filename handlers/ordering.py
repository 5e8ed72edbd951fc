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
    CLEAR = -2
    RESTORE = -1
    USER = 0
    MEASURE = 1
    STOP = 2
    SAVE = 3
    REPORT = 4


class _InPhase:
    def __init__(self, handler: Callable[[Engine], Any], phase: Phase) -> None:
        self._handler, self._phase = handler, phase
        # What ignite looks at when it is asked to find or remove a handler.
        self._parent = lambda: handler

    def __call__(self, engine: Engine) -> None:
        self._handler(engine)


def add_in_phase(engine: Engine, event: Any, handler: Callable[[Engine], Any], phase: Phase) -> None:
    """Adds ``handler(engine)``. A callable handler object states its phase in ``_phase`` instead."""
    engine.add_event_handler(event, _InPhase(handler, phase))
    keep_in_order(engine)


def keep_in_order(engine: Engine) -> None:
    """Sorts the handlers now, and again at the start of each run for those that are added later."""
    if not engine.has_event_handler(_sort, Events.STARTED):
        engine.add_event_handler(Events.STARTED, _sort)
    _sort(engine)


def _sort(engine: Engine) -> None:
    # New lists, since the engine may be walking one of the old ones.
    for event, entries in engine._event_handlers.items():
        engine._event_handlers[event] = sorted(entries, key=lambda entry: _phase_of(entry[0]))


def _phase_of(handler: Any) -> Phase:
    phase = inspect.getattr_static(inspect.unwrap(handler), "_phase", None)
    return phase if isinstance(phase, Phase) else Phase.USER
