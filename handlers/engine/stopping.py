"""How a handler stops a run, and how the run says why."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ignite.engine import Engine, Events

from ...distributed.errors import name_ranks
from .phases import Phase, add_in_phase

logger = logging.getLogger("instep")

# The reason decides whether the run is saved, and whether it goes on when it is resumed.
_WEIGHTS = {"TerminateOnNan": 3, "EarlyStopping": 2, "Preemption": 1}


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
    """Every rank calls it at the same step. The weightiest reason stands, and rank 0 logs each."""
    earlier = stop_reason(engine) if engine.should_terminate else None
    if earlier is None or _WEIGHTS.get(reason.handler, 0) > _WEIGHTS.get(earlier.handler, 0):
        vars(engine.state)["stop_reason"] = reason
    if rank == 0:
        state = engine.state
        message = "%s stops the run at epoch %d, iteration %d: %s"
        logger.log(level, message, reason.handler, state.epoch, state.iteration, reason.message)
    clear_reason_at_start(engine)
    engine.terminate()


def reason_from(handler: str, findings: Sequence[str | None]) -> StopReason | None:
    """The reason to stop, given what each rank has found, if any rank has found something."""
    ranks_of: dict[str, list[int]] = {}
    for rank, finding in enumerate(findings):
        if finding is not None:
            ranks_of.setdefault(finding, []).append(rank)
    message = "; ".join(f"{finding} on {name_ranks(ranks)}" for finding, ranks in ranks_of.items())
    ranks = tuple(rank for rank, finding in enumerate(findings) if finding is not None)
    return StopReason(handler, message, ranks) if ranks else None


def stop_reason(engine: Engine) -> StopReason | None:
    return getattr(engine.state, "stop_reason", None)


def has_diverged(engine: Engine) -> bool:
    reason = stop_reason(engine)
    return reason is not None and reason.handler == "TerminateOnNan"


def clear_reason_at_start(engine: Engine) -> None:
    vars(engine.state).setdefault("stop_reason", None)
    if not engine.has_event_handler(_clear_reason, Events.STARTED):
        add_in_phase(engine, Events.STARTED, _clear_reason, Phase.CLEAR)


def _clear_reason(engine: Engine) -> None:
    vars(engine.state)["stop_reason"] = None
