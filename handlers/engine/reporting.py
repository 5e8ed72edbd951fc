"""Runs a handler's work on rank 0 alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from operator import or_
from typing import Any

from ignite.engine import Engine, EventsList

from ...distributed.discovery import GroupLike, channel_of
from .phases import Phase, add_in_phase

_is_alone = ContextVar("is_alone", default=False)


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
    add_in_phase(engine, filtered_alone(event), handler, phase)


@contextmanager
def alone() -> Iterator[None]:
    """Marks work that other ranks may not be doing, in which an event's filter must not wait for them."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def is_alone() -> bool:
    return _is_alone.get()


def filtered_alone(event: Any) -> Any:
    """The event, for a handler that may be attached on some ranks only."""
    if isinstance(event, EventsList):
        return reduce(or_, map(filtered_alone, event), EventsList())
    if getattr(event, "filter", None) is None:
        return event
    return event(partial(_ask_alone, event.filter))


def _ask_alone(event_filter: Callable[[Engine, int], bool], engine: Engine, count: int) -> bool:
    with alone():
        return event_filter(engine, count)


def at_every(event: Any, every: int) -> Any:
    if every == 1:
        return event
    if not callable(event) or getattr(event, "filter", None) is not None:
        raise ValueError(f"every={every} needs one plain event, such as Events.EPOCH_COMPLETED, got {event}")
    return event(every=every)
