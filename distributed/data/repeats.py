"""Which ranks have run out of batches, and only repeat one so that a sharded model can go on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Repeats(NamedTuple):
    """Of the step under way.

    Attributes:
        ranks: By their numbers in the whole job.
        is_here: This rank is one of them.
    """

    ranks: frozenset[int] = frozenset()
    is_here: bool = False


_NONE = Repeats()
_repeats = ContextVar("repeats", default=_NONE)

current_repeats = _repeats.get
note_repeats = _repeats.set


@contextmanager
def noting_repeats() -> Iterator[None]:
    """What is noted in the block ends with it."""
    token = _repeats.set(_NONE)
    try:
        yield
    finally:
        _repeats.reset(token)
