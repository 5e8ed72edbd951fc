"""Runs a handler's work on rank 0 alone."""

from collections.abc import Callable
from typing import Any

from ignite.engine import Engine

from ...distributed.discovery import GroupLike, channel_of
from .phases import Phase, add_in_phase


def add_on_rank_zero(
    engine: Engine, event: Any, work: Callable[[Engine], None], group: GroupLike, phase: Phase = Phase.REPORT
) -> None:
    """The rank is looked up when the event fires. The others hear from rank 0 only if ``work`` raises."""

    def handler(engine: Engine) -> None:
        channel = channel_of(group)
        if channel.rank == 0:
            with channel.guard("a handler on rank 0"):
                work(engine)

    # The name under which ignite's profilers list it.
    handler.__qualname__ = work.__qualname__
    add_in_phase(engine, event, handler, phase)


def at_every(event: Any, every: int) -> Any:
    if every == 1:
        return event
    if not callable(event) or getattr(event, "filter", None) is not None:
        raise ValueError(f"every={every} needs one plain event, such as Events.EPOCH_COMPLETED, got {event}")
    return event(every=every)
