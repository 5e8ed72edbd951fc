"""How a handler stops a run, and how the run says why."""

import logging
from dataclasses import dataclass

from ignite.engine import Engine, Events

from .ordering import Phase, add_in_phase

logger = logging.getLogger("instep")


@dataclass(frozen=True)
class StopReason:
    """What ``engine.state.stop_reason`` holds, on all ranks, once a handler has stopped the run.

    Attributes:
        handler: The handler's name, such as "EarlyStopping".
        message: The cause in words.
        ranks: The ranks on which it arose. Empty if it is common to all.
    """

    handler: str
    message: str
    ranks: tuple[int, ...] = ()


def stop(engine: Engine, reason: StopReason, rank: int, level: int = logging.WARNING) -> None:
    """Every rank calls it at the same step. The first reason stands, and rank 0 logs each."""
    if not (engine.should_terminate and stop_reason(engine)):
        vars(engine.state)["stop_reason"] = reason
    if rank == 0:
        state = engine.state
        message = "%s stops the run at epoch %d, iteration %d: %s"
        logger.log(level, message, reason.handler, state.epoch, state.iteration, reason.message)
    clear_reason_at_start(engine)
    engine.terminate()


def stop_reason(engine: Engine) -> StopReason | None:
    return getattr(engine.state, "stop_reason", None)


def clear_reason_at_start(engine: Engine) -> None:
    vars(engine.state).setdefault("stop_reason", None)
    if not engine.has_event_handler(_clear_reason, Events.STARTED):
        add_in_phase(engine, Events.STARTED, _clear_reason, Phase.CLEAR)


def _clear_reason(engine: Engine) -> None:
    vars(engine.state)["stop_reason"] = None
