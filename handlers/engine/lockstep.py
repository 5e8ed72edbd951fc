"""An exchange for which the ranks must be at the same event, and not only in the same handler."""

from typing import Any

from ignite.engine import Engine, State

from ...distributed.errors import MismatchError
from ...distributed.exchange.channel import Channel, differing_tags
from . import internals

_CURE = (
    "\nAttach the handler on every rank, with the same arguments and the same event, to an engine that "
    "fires that event equally often on each. An evaluator's ranks need not have equally many steps. "
    "To let a rank act alone, pass group=local()."
)


def gather_at_event(engine: Any, channel: Channel, handler: str, value: Any) -> list[Any]:
    """``handler`` names the handler, with those of its arguments that must be alike on all ranks."""
    if channel.size == 1:
        return channel.gather(handler, value)
    try:
        return channel.gather(handler + _position_of(engine), value)
    except MismatchError as error:
        if differing_tags(error):
            error.args = (f"{error}{_CURE}",)
        raise


def _position_of(engine: Engine) -> str:
    """By the event's own count: at the end of an epoch, ranks may have taken different numbers of steps."""
    counter = State.event_to_attr.get(internals.event_being_fired(engine))
    return f" at {counter} {getattr(engine.state, counter)}" if counter in ("epoch", "iteration") else ""
