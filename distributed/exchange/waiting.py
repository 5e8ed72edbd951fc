"""The slow path of an exchange: who is missing, and why. A quick exchange never gets here."""

import math
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ..backends.base import Backend, Pending, TransportError
from ..errors import (
    DeadlineError,
    LateRankWarning,
    OutOfStepError,
    RankFailedError,
    RankLostError,
    name_ranks,
    table_by_rank,
)

POLL_SECONDS = 0.5
_WARN_SECONDS = 30.0
_ROLL_CALL_SECONDS = 2.0


def deadline_seconds() -> float:
    text = os.environ.get("INSTEP_TIMEOUT") or "1800"
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"INSTEP_TIMEOUT must be a positive number of seconds, got {text!r}")


def failure_error(failures: dict[int, str]) -> RankFailedError:
    return RankFailedError(f"{name_ranks(failures).capitalize()} failed:{table_by_rank(failures)}")


class Watch:
    """One rank's view of the board during the exchange with that number.

    ``likely_cause`` gives lines to add to the report of a long wait.
    """

    def __init__(
        self, backend: Backend, number: int, tag: str, likely_cause: Callable[[], str] = str
    ) -> None:
        self._likely_cause = likely_cause
        self._backend = backend
        self._number = number
        self._tag = tag
        self._round = 0
        self._board_is_lost = False

    def wait(self, pending: Pending, has_deadline: bool = True) -> np.ndarray:
        self._round += 1
        result = pending(POLL_SECONDS)
        if result is not None:
            return result

        start = time.monotonic() - POLL_SECONDS
        deadline = deadline_seconds()
        warn_at = min(_WARN_SECONDS, deadline / 2)
        self._sign_in()
        while result is None:
            if failures := self.failures():
                raise failure_error(failures)
            if self._read("lost"):
                raise TransportError("another rank saw its connection break")
            waited = time.monotonic() - start
            if has_deadline and waited >= deadline:
                raise DeadlineError(
                    f"{self._lateness(waited)}\nGiving up. INSTEP_TIMEOUT sets this deadline."
                )
            if waited >= warn_at:
                warn_at = math.inf
                warnings.warn(f"{self._lateness(waited)}\nThe wait goes on.", LateRankWarning, stacklevel=1)
            result = pending(POLL_SECONDS)
        return result

    def announce_failure(self, text: str) -> None:
        # It may name a path that is not UTF-8.
        self._post("failed", text.encode(errors="backslashreplace").decode())

    def failures(self) -> dict[int, str]:
        return self._read("failed")

    def explain(self, cause: TransportError) -> OutOfStepError:
        """Calls the roll after a broken connection. Whoever does not answer is gone."""
        self._sign_in()
        self._post("lost", "")
        present = self._present()
        end = time.monotonic() + (_ROLL_CALL_SECONDS if self._backend.size > 2 else 0)
        while time.monotonic() < end and not self._board_is_lost:
            time.sleep(0.1)
            present |= self._present()
        if failures := self.failures():
            return failure_error(failures)

        gone = self._missing(present)
        if len(gone) == 1:
            who = name_ranks(gone)
        elif self._board_is_lost and 0 in gone:
            who = "the job's store, and so probably with rank 0, which hosts it"
        else:
            who = f"at least one of {name_ranks(gone)}" if gone else "another rank"
        return RankLostError(f"Lost contact with {who} ({cause}). Still there:{table_by_rank(present)}")

    def _lateness(self, waited: float) -> str:
        present = self._present()
        missing = self._missing(present)
        if not missing:
            who = "data from the other ranks, which have all arrived"
        elif len(missing) > 1 and (self._backend.board is None or self._board_is_lost):
            who = "other ranks, which this backend cannot name"
        else:
            who = name_ranks(missing)
        cause = "" if self._board_is_lost else self._likely_cause()
        return f"Waited {waited:.0f} s for {who}. Waiting:{table_by_rank(present)}{cause}"

    def _sign_in(self) -> None:
        self._post(f"waiting{max(self._round, 1)}", self._tag)

    def _present(self) -> dict[int, str]:
        return self._read(f"waiting{max(self._round, 1)}") | {self._backend.rank: self._tag}

    def _missing(self, present: dict[int, str]) -> list[int]:
        return [rank for rank in range(self._backend.size) if rank not in present]

    def _post(self, topic: str, text: str) -> None:
        if self._backend.board is not None and not self._board_is_lost:
            try:
                # The store takes 8 MiB for a key, and thousands of ranks may write to one.
                self._backend.board.post(f"{topic}.{self._number}", self._backend.rank, text[:1000])
            except TransportError:
                self._board_is_lost = True

    def _read(self, topic: str) -> dict[int, str]:
        if self._backend.board is not None and not self._board_is_lost:
            try:
                return self._backend.board.read(f"{topic}.{self._number}")
            except TransportError:
                self._board_is_lost = True
        return {}
