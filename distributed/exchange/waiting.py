"""The slow path of an exchange: who is missing, and why. A quick exchange never gets here."""

import time
import warnings
from collections.abc import Callable

import numpy as np

from ..backends.base import Backend, Pending
from ..backends.board import NoBoardError, TransportError
from ..backends.waits import JOB, Wait
from ..errors import (
    DeadlineError,
    LateRankWarning,
    OutOfStepError,
    RankFailedError,
    name_ranks,
    table_by_rank,
)
from .watchdog import Findings, Stay, Timing, watchdog_of

POLL_SECONDS = 0.5
_ROLL_CALL_SECONDS = 2.0
# How long an error at the deadline may wait for the watchdog's findings.
_FINDINGS_SECONDS = 3.0


def failure_error(failures: dict[int, str]) -> RankFailedError:
    return RankFailedError(f"{name_ranks(failures).capitalize()} failed:{table_by_rank(failures)}")


class Waiting:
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
        self._posted: list[str] = []
        self._board_trouble: TransportError | None = None

    def wait(self, pending: Pending, has_deadline: bool = True) -> np.ndarray:
        """An exchange without a deadline is one that follows the rank's work."""
        self._round += 1
        result = pending(POLL_SECONDS)
        if result is not None:
            return result

        wait = Wait(self._tag, self._backend.key, is_blocking=True)
        stay = Stay(wait, time.monotonic() - POLL_SECONDS, self._number, is_final=not has_deadline)
        watchdog = watchdog_of(self._backend)
        watchdog.observer.in_exchange = stay
        try:
            return self._wait_long(pending, stay, watchdog.is_running)
        finally:
            watchdog.observer.in_exchange = None

    def announce_failure(self, text: str) -> None:
        # It may name a path that is not UTF-8.
        self._post("failed", text.encode(errors="backslashreplace").decode())

    def failures(self) -> dict[int, str]:
        return self._read("failed")

    def withdraw(self) -> None:
        """Once all ranks are past this exchange."""
        while self._posted and self._backend.board is not None:
            self._backend.board.withdraw(self._posted.pop(), self._backend.rank)

    def explain(self, cause: TransportError) -> OutOfStepError:
        """Calls the roll after a broken connection. Whoever does not answer is gone."""
        self._sign_in()
        self._post("lost", str(cause))
        present = self._present()
        end = time.monotonic() + (_ROLL_CALL_SECONDS if self._backend.size > 2 else 0)
        while time.monotonic() < end and self._board_trouble is None:
            time.sleep(0.1)
            present |= self._present()
        if failures := self.failures():
            return failure_error(failures)

        gone = self._missing(present)
        if len(gone) == 1:
            who = name_ranks(gone)
        elif self._board_trouble is not None and 0 in gone:
            who = "the job's store, and so probably with rank 0, which hosts it"
        else:
            who = f"at least one of {name_ranks(gone)}" if gone else "another rank"
        text = f"Lost contact with {who} ({cause}). Still there:{table_by_rank(present)}"
        return self._backend.lost_error(text + self._backend.connection_advice())

    def _wait_long(self, pending: Pending, stay: Stay, is_watched: bool) -> np.ndarray:
        has_warned = False
        self._sign_in()
        while True:
            if failures := self.failures():
                raise failure_error(failures)
            if lost := self._read("lost"):
                raise TransportError(next(iter(lost.values())))
            timing, findings = Timing.now(), stay.findings
            is_watched = is_watched and timing.mode != "off"
            if findings is not None and findings.ends_job:
                raise DeadlineError(f"{self._lateness(stay.seconds, findings)}\n{findings.outlook}")
            if not stay.is_final and stay.seconds >= timing.deadline:
                raise self._deadline_error(stay, timing, is_watched)
            if not has_warned and _is_time_to_warn(stay, timing, is_watched):
                has_warned = True
                text = f"{self._lateness(stay.seconds, stay.findings)}\nThe wait goes on."
                warnings.warn(text, LateRankWarning, stacklevel=1)
            if (result := pending(min(POLL_SECONDS, timing.poll))) is not None:
                return result

    def _deadline_error(self, stay: Stay, timing: Timing, is_watched: bool) -> DeadlineError:
        waited, end = stay.seconds, time.monotonic() + _FINDINGS_SECONDS
        while is_watched and not timing.is_at_deadline(stay) and time.monotonic() < end:
            time.sleep(0.05)
        lateness = self._lateness(waited, stay.findings, is_recent=timing.is_at_deadline(stay))
        if stay.findings is not None and stay.findings.ends_job:
            return DeadlineError(f"{lateness}\n{stay.findings.outlook}")
        return DeadlineError(f"{lateness}\nGiving up. INSTEP_TIMEOUT sets this deadline.")

    def _lateness(self, waited: float, findings: Findings | None, is_recent: bool = True) -> str:
        known = findings.exchange if findings and is_recent and self._backend.key == JOB else None
        # The sign-ins are the last resort: for all ranks to read them costs the square of their number.
        who, waiting = known[1:] if known and known[0] == self._number else self._by_sign_ins()
        text = f"Waited {waited:.0f} s for {who or 'data from the other ranks, which have all arrived'}."
        text += f" Waiting:{waiting}{self._likely_cause()}{self._backend.connection_advice()}"
        if findings is not None and findings.is_of_all:
            when = "" if is_recent else f", {findings.seconds:.0f} s into the wait"
            return f"{text}\nThe ranks of the whole job{when}:{findings.table}\n{findings.blame}"
        return text if self._board_trouble is None else f"{text}\nNo more is known: {self._board_trouble}."

    def _by_sign_ins(self) -> tuple[str, str]:
        present = self._present()
        missing = self._missing(present)
        if len(missing) > 1 and isinstance(self._board_trouble, NoBoardError) and 0 in missing:
            who = "rank 0, and perhaps others"
        elif len(missing) > 1 and (self._backend.board is None or self._board_trouble is not None):
            who = "other ranks, which cannot be named"
        else:
            who = name_ranks(missing) if missing else ""
        return who, table_by_rank(present)

    def _sign_in(self) -> None:
        self._post(f"waiting{max(self._round, 1)}", self._tag)

    def _present(self) -> dict[int, str]:
        return self._read(f"waiting{max(self._round, 1)}") | {self._backend.rank: self._tag}

    def _missing(self, present: dict[int, str]) -> list[int]:
        return [rank for rank in range(self._backend.size) if rank not in present]

    def _post(self, topic: str, text: str) -> None:
        if self._backend.board is not None:
            self._posted.append(f"{topic}.{self._number}")
            # The store takes 8 MiB for a key, and thousands of ranks may write to one.
            self._backend.board.post(self._posted[-1], self._backend.rank, text[:1000])

    def _read(self, topic: str) -> dict[int, str]:
        self._board_trouble = None
        try:
            return {} if (board := self._backend.board) is None else board.read(f"{topic}.{self._number}")
        except TransportError as error:
            self._board_trouble = error
            return {}


def _is_time_to_warn(stay: Stay, timing: Timing, is_watched: bool) -> bool:
    """The warning waits a little for the watchdog, which knows where the late rank is."""
    if stay.findings is not None:
        return stay.seconds >= timing.warning and not stay.findings.is_excused
    return stay.seconds >= timing.warning + (2 * timing.window if is_watched else 0)
