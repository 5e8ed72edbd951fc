"""Marks instep's own work that may rightly take long, such as a save. Waiting for it is no fault."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# By thread, and not by rank: the watchdog and signal handlers ask from outside the rank.
_under_way: dict[int, str] = {}


@contextmanager
def long_work(doing: str) -> Iterator[None]:
    """``doing`` follows "is", as in "saving a checkpoint". The outermost block names the work."""
    thread = threading.get_ident()
    if thread in _under_way:
        yield
        return
    _under_way[thread] = doing
    try:
        yield
    finally:
        del _under_way[thread]


def long_work_of(thread: int) -> str | None:
    return _under_way.get(thread)


def is_long_work_under_way() -> bool:
    """On any thread of this process."""
    return bool(_under_way)
