"""Joins a job on a helper thread, so that the wait can be reported, interrupted and given up."""

import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from ..errors import DeadlineError
from ..settings import deadline_seconds, warning_seconds, watchdog_mode

SHORTEST_FAULT_SECONDS = 5.0
"""A store or a connection that takes less may be merely busy."""


class Holdup(NamedTuple):
    """What a rank that joins is waiting for.

    Attributes:
        fault_since: When it became more than a rank that is slow to start, if it has. From then on
            ``INSTEP_TIMEOUT`` applies.
        is_reported_by_another: Some other rank knows better.
    """

    text: str
    fault_since: float = math.inf
    is_reported_by_another: bool = False


def wait_to_join(
    rank: object, join: Callable[[], None], holdup: Callable[[], Holdup], timeout: float
) -> None:
    """``timeout`` is for ranks that are merely late."""
    start, report_at = time.monotonic(), warning_seconds()
    joined: Future[None] = Future()

    def run() -> None:
        try:
            joined.set_result(join())
        except BaseException as error:
            joined.set_exception(error)

    threading.Thread(target=run, name="instep-join", daemon=True).start()
    while not wait([joined], 0.2).done:
        waited, found, mode = time.monotonic() - start, holdup(), watchdog_mode()
        text = f"has been waiting for {waited:.0f} s to join the job. {found.text}"
        has_failed = time.monotonic() - found.fault_since >= max(deadline_seconds(), SHORTEST_FAULT_SECONDS)
        if has_failed or waited >= (deadline_seconds() if mode == "end" else timeout):
            raise DeadlineError(f"Rank {rank} {text}\nGiving up. INSTEP_TIMEOUT sets this deadline.")
        if waited >= report_at and mode != "off" and not found.is_reported_by_another:
            report_at = 2 * waited
            print(f"instep: rank {rank} {text}\n", end="", file=sys.stderr, flush=True)
    joined.result()
