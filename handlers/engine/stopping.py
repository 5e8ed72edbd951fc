"""Why a run was stopped."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ...distributed.errors import name_ranks

logger = logging.getLogger("instep")

# The reason decides whether the run is saved, and whether it goes on when it is resumed.
_WEIGHTS = {"TerminateOnNan": 3, "EarlyStopping": 2, "Preemption": 1}


@dataclass(frozen=True)
class StopReason:
    """Why a handler stopped the run. It is in ``engine.state.stop_reason``, and the same on all ranks.

    ``stop_reason`` is None if no handler has stopped the run. If several stop it at the same step, the reason
    is that of the first among `TerminateOnNan`, `EarlyStopping`, `Preemption` and `TimeLimit`, in whatever
    order they were attached.

    Attributes:
        handler: The handler's name, such as "EarlyStopping".
        message: The cause in words.
        ranks: The ranks on which the cause arose. It is empty if the cause is common to all.
    """

    handler: str
    message: str
    ranks: tuple[int, ...] = ()


def outweighs(reason: StopReason, earlier: StopReason | None) -> bool:
    return earlier is None or _WEIGHTS.get(reason.handler, 0) > _WEIGHTS.get(earlier.handler, 0)


def reason_from(handler: str, findings: Sequence[str | None]) -> StopReason | None:
    """The reason to stop, given what each rank has found, if any rank has found something."""
    ranks_of: dict[str, list[int]] = {}
    for rank, finding in enumerate(findings):
        if finding is not None:
            ranks_of.setdefault(finding, []).append(rank)
    message = "; ".join(f"{finding} on {name_ranks(ranks)}" for finding, ranks in ranks_of.items())
    ranks = tuple(rank for rank, finding in enumerate(findings) if finding is not None)
    return StopReason(handler, message, ranks) if ranks else None
