"""Stops all ranks at one step when the time is up."""

import logging
import time
from typing import Any

from ignite.engine import Engine

from ..common.arguments import check_number
from ..distributed.discovery import GroupLike
from .engine.phases import Phase
from .engine.polling import StopPoller
from .engine.stopping import logger


class TimeLimit:
    """Stops the run on all ranks at the same step once a time limit has passed on any rank.

    The time counts from when the handler is built. The ranks check about twice a second, and a step or a
    validation in progress is finished first. So leave room for one validation and one save before your
    scheduler's own limit. A `Checkpoint` with ``resume=True`` saves when the run stops.

    Example:
        >>> trainer = Engine(lambda engine, batch: time.sleep(0.01))
        >>> TimeLimit(0.05).attach(trainer)
        >>> trainer.run(range(1000)).stop_reason.message
        'the limit of 0.05 s has passed on rank 0'

    Args:
        limit_sec: The limit in seconds. The default is 8 hours.
        group: The ranks that stop together, by default all.
    """

    logger = logger
    _phase = Phase.STOP

    def __init__(self, limit_sec: float = 28800, *, group: GroupLike = None) -> None:
        self.limit_sec = check_number("limit_sec", limit_sec, 0, inclusive=False)
        self.start_time = time.time()
        self._poller = StopPoller(self, "TimeLimit", logging.INFO, group)

    def attach(self, engine: Engine, *, event: Any = None) -> None:
        """Attaches the handler to a trainer. Call it on every rank.

        Args:
            engine: An engine that takes equally many steps on each rank.
            event: Where the run may stop. By default that is after any step or epoch. With
                ``Events.EPOCH_COMPLETED`` it stops only between epochs.
        """
        if event is None:
            self._poller.attach(engine)
        else:
            engine.add_event_handler(event, self)
            self._poller.follow(engine)

    def __call__(self, engine: Engine) -> None:
        """Checks the time, for use with ``add_event_handler``. Every rank must call it equally often."""
        self._poller.tick(engine)

    def _cause_to_stop(self) -> str | None:
        is_up = time.time() - self.start_time > self.limit_sec
        return f"the limit of {self.limit_sec:g} s has passed" if is_up else None
