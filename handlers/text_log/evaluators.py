"""Finds the engines that a trainer's handlers may run with plain ``run``."""

import time

from ignite.engine import Engine, Events

from ..engine import internals
from ..engine.phases import Phase, add_in_phase
from ..engine.references import reachable
from ..engine.run import Run

# Searches take at most about a hundredth of a run's time.
_PAUSE_PER_SECOND_OF_SEARCH = 100


class EvaluatorSearch:
    """Gives each a `Run`, which tells its parent of results. Handlers may build them late, so it repeats."""

    def __init__(self) -> None:
        self._next_at = 0.0

    def attach(self, engine: Engine) -> None:
        add_in_phase(engine, Events.STARTED, self._started, Phase.CLEAR)
        add_in_phase(engine, Events.EPOCH_STARTED, self._epoch_started, Phase.LAST)

    def _started(self, engine: Engine) -> None:
        self._next_at = 0.0
        _search(engine)

    def _epoch_started(self, engine: Engine) -> None:
        if (start := time.monotonic()) >= self._next_at:
            _search(engine)
            self._next_at = start + _PAUSE_PER_SECOND_OF_SEARCH * (time.monotonic() - start)


def _search(engine: Engine) -> None:
    for _, each in reachable([("the handlers", call) for call in internals.calls_of(engine)], Engine):
        Run.of(each)
