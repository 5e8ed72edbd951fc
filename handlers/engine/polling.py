"""Stops all ranks soon after one of them finds a cause, without an exchange at every step.

A rank cannot go by its own clock, since all must exchange at the same step. So at each check the ranks
also agree on the number of steps to the next one.
"""

import logging
import time
from typing import Protocol

from ignite.engine import Engine, Events

from ...distributed.discovery import GroupLike, channel_of
from . import internals
from .lockstep import gather_at_event
from .phases import Phase, add_in_phase
from .run import Run
from .stopping import reason_from

_SECONDS_BETWEEN_CHECKS = 0.5
# Shorter epochs have no validation that is worth a check on each side.
_SECONDS_OF_A_LONG_EPOCH = 1.0
# If quick steps turn slow, no more than this many pass before the ranks find out.
LONGEST_STRIDE = 100


class Countdown:
    """Counts events down to the next check, which should come after about ``seconds``."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.start(1)

    def start(self, stride: int) -> None:
        self._left = self.stride = stride
        self._started_at = time.monotonic()

    def tick(self) -> bool:
        self._left -= 1
        return self._left <= 0

    def proposal(self) -> int:
        """The stride that suits this rank. It shrinks at once, but grows slowly: few steps may mislead."""
        elapsed = max(time.monotonic() - self._started_at, 1e-9)
        fitting = int((self.stride - self._left) * self._seconds / elapsed)
        return max(1, min(fitting, 4 * self.stride, LONGEST_STRIDE))


class Polled(Protocol):
    logger: logging.Logger

    def _cause_to_stop(self) -> str | None: ...


class StopPoller:
    """Asks a handler on all ranks about twice a second, and stops the run if any has a cause.

    ``arguments`` spells those of the handler's that must be alike on all ranks.
    """

    def __init__(self, handler: Polled, name: str, level: int, group: GroupLike, arguments: str = "") -> None:
        self._handler, self._name, self._level, self._group = handler, name, level, group
        self._tag = f"{name}({arguments})" if arguments else name
        self._restart()

    def attach(self, engine: Engine) -> None:
        """Also checks on both sides of a long epoch's end, where validations run, and at the run's end."""
        self.follow(engine)
        # The first on an engine checks for the others too, so that all share one exchange.
        if not self._sharing(engine):
            add_in_phase(engine, Events.ITERATION_COMPLETED, self._step_completed, Phase.STOP)
            add_in_phase(engine, Events.EPOCH_COMPLETED, self._epoch_completed, Phase.STOP)
        Run.of(engine).pollers.append(self)

    def follow(self, engine: Engine) -> None:
        """Starts afresh with each run: after an exception, the ranks' counts may differ."""
        if not engine.has_event_handler(self._restart, Events.STARTED):
            add_in_phase(Run.of(engine).engine, Events.STARTED, self._restart, Phase.CLEAR)

    def tick(self, engine: Engine) -> None:
        """Counts one event of any kind, and checks if it is the agreed one."""
        if self._steps.tick():
            self.follow(engine)
            self._check(engine, self._steps, [self])

    def _step_completed(self, engine: Engine) -> None:
        state = engine.state
        ends_long_epoch = (
            self._epochs.stride == 1 and state.epoch_length and state.iteration % state.epoch_length == 0
        )
        if self._steps.tick() or ends_long_epoch or state.iteration == state.max_iters:
            self._check(engine, self._steps, self._sharing(engine))

    def _epoch_completed(self, engine: Engine) -> None:
        if self._epochs.tick() or internals.is_done(engine):
            self._check(engine, self._epochs, self._sharing(engine))

    def _sharing(self, engine: Engine) -> list["StopPoller"]:
        """Those attached to the engine for this group, in an order that does not depend on attaching."""
        pollers = [each for each in Run.of(engine).pollers if each._group is self._group]
        return sorted(pollers, key=lambda each: each._name)

    def _check(self, engine: Engine, countdown: Countdown, pollers: list["StopPoller"]) -> None:
        channel, own = channel_of(self._group), [each._handler._cause_to_stop() for each in pollers]
        reports = [(1, *own)]
        if channel.size > 1:
            tag = " and ".join(each._tag for each in pollers)
            reports = gather_at_event(engine, channel, tag, (countdown.proposal(), *own))
        strides, *findings = zip(*reports, strict=True)
        countdown.start(min(strides))
        for each, by_rank in zip(pollers, findings, strict=True):
            if reason := reason_from(each._name, by_rank):
                each.has_stopped_run = True
                Run.of(engine).stop(reason, channel.rank, each._level, each._handler.logger)

    def _restart(self, engine: Engine | None = None) -> None:
        self.has_stopped_run = False
        self._steps = Countdown(_SECONDS_BETWEEN_CHECKS)
        self._epochs = Countdown(2 * _SECONDS_OF_A_LONG_EPOCH)
