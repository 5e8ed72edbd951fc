"""How a rank that has waited long finds out where the others are.

It puts a notice under one key, at which every rank looks now and then. Each posts its note. The rank that
asked reads them, and adds its findings to the notice. So the others' traffic does not grow with the world.
"""

import json
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...backends.board import Board, NoBoardError, TransportError
from ...settings import deadline_seconds, warning_seconds, watchdog_mode
from .findings import Findings, Note, Waits, own_findings
from .observer import Stay

_NOTICE = "watchdog"
_SHORTEST_WINDOW_SECONDS = 2.0


class Timing(NamedTuple):
    """In seconds."""

    mode: str
    warning: float
    deadline: float

    @staticmethod
    def now() -> "Timing":
        return Timing(watchdog_mode(), warning_seconds(), deadline_seconds())

    @property
    def poll(self) -> float:
        """Between two looks at the notice."""
        return self.warning / 10

    @property
    def lead(self) -> float:
        """By which the asking comes before the report."""
        return self.warning / 4

    @property
    def window(self) -> float:
        """In which ranks must answer."""
        return max(self.lead, _SHORTEST_WINDOW_SECONDS)

    def due(self, stay: Stay) -> float:
        """When the next report is: at the warning time, at twice the last one's time, and at the deadline."""
        if stay.findings is None:
            return min(self.warning, stay.wait.report_within if stay.wait else math.inf)
        if stay.findings.ends_job:
            return math.inf
        doubled = stay.found_after + max(stay.findings.seconds, self.warning)
        is_settled = self.is_at_deadline(stay) and (self.mode != "end" or stay.wait is None)
        return doubled if is_settled else min(doubled, self.deadline)

    def is_at_deadline(self, stay: Stay) -> bool:
        """Whether its findings are recent enough to stand for that moment."""
        return stay.findings is not None and stay.found_after > self.deadline - self.warning / 2

    def is_overdue(self, seconds: float) -> bool | None:
        return seconds >= self.deadline if self.mode == "end" else None


@dataclass
class _Round:
    """One notice, as a rank that has answered it sees it."""

    name: str
    stay: Stay
    since: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since


@dataclass
class _Reading(_Round):
    """One notice, as the rank that put it sees it. ``suspects`` seemed stuck for good in the one before."""

    suspects: dict[int, Note] | None = None
    texts: dict[int, str] = field(default_factory=dict)
    waits: Waits | None = None
    findings: Findings | None = None


class Inquiries:
    """One rank's part. No method waits for another rank."""

    def __init__(self, board: Board | None, rank: int, size: int) -> None:
        self._board, self._rank, self._size = board, rank, size
        self._answered: _Round | None = None
        self._reading: _Reading | None = None
        self._abandoned: str | None = None
        self._looked_at = time.monotonic()
        self._failing_since: float | None = None

    def attend(self, stay: Stay, note: Callable[[], Note], timing: Timing) -> tuple[Findings, bool] | None:
        """Returns any new findings about that stay, and whether it is for this rank to print them."""
        must_ask = stay.wait is not None and stay.seconds >= timing.due(stay) - timing.lead
        if not (must_ask or self._answered or time.monotonic() >= self._looked_at + timing.poll):
            return None
        self._looked_at = time.monotonic()
        try:
            if self._board is None:
                raise NoBoardError("this backend has no store")
            found = self._follow_notice(self._board, stay, note, timing, must_ask)
        except TransportError as trouble:
            self._failing_since = self._failing_since or time.monotonic()
            # One failure may only show that this process was suspended. A rank that is not waiting cannot
            # know if others are, but a store that goes on failing is a sign.
            patience = timing.poll if stay.wait else timing.warning / 2
            has_failed = time.monotonic() - self._failing_since > patience
            is_of_use = has_failed and (stay.wait is not None or not isinstance(trouble, NoBoardError))
            is_due = is_of_use and stay.seconds >= timing.due(stay)
            return self._own(stay, note, str(trouble), timing) if is_due else None
        self._failing_since = None
        return found

    def close(self) -> None:
        """Takes back this rank's notice. Its note in another's round stays, since that may still be read."""
        reading, self._reading = self._reading, None
        if self._board is not None and reading is not None:
            self._withdraw(self._board)
            # Ranks that have yet to see that the job ends still need the notice.
            if not (reading.findings and reading.findings.ends_job):
                self._board.delete(_NOTICE)

    def _follow_notice(
        self, board: Board, stay: Stay, note: Callable[[], Note], timing: Timing, must_ask: bool
    ) -> tuple[Findings, bool] | None:
        name, findings = json.loads(board.get(_NOTICE) or "[null, null]")
        # Of ranks that ask at once, the last to write stays the reader.
        if self._reading is not None and self._reading.name != name:
            self._reading = None
        if self._answered is not None and self._answered.name != name:
            self._withdraw(board)

        reading, answered = self._reading, self._answered
        if reading is not None and reading.findings is None:
            return self._read(board, reading, stay, note, timing)
        if answered is not None and (findings or answered.seconds > timing.window + timing.poll + 3):
            self._withdraw(board)
            self._abandoned = name
            if answered.stay is not stay:
                return None
            if findings:
                return Findings(*findings), False
            return self._own(stay, note, "the rank that was asking through the store is gone", timing)
        if name is not None and not findings and name != self._abandoned:
            if answered is None:
                self._answer(board, _Round(name, stay), note)
        elif must_ask:
            self._ask(board, stay, note)
        elif reading is not None and reading.seconds > timing.window:
            self.close()
        return None

    def _ask(
        self, board: Board, stay: Stay, note: Callable[[], Note], suspects: dict[int, Note] | None = None
    ) -> None:
        self._withdraw(board)
        self._reading = _Reading(secrets.token_hex(4), stay, suspects=suspects)
        board.put(_NOTICE, json.dumps([self._reading.name, None]))
        self._answer(board, self._reading, note)

    def _answer(self, board: Board, answered: _Round, note: Callable[[], Note]) -> None:
        self._answered = answered
        board.post(f"notes.{answered.name}", self._rank, json.dumps(note(), separators=(",", ":")))

    def _read(
        self, board: Board, reading: _Reading, stay: Stay, note: Callable[[], Note], timing: Timing
    ) -> tuple[Findings, bool] | None:
        if reading.stay is not stay:
            self.close()
            return None
        if reading.waits is None:
            texts = reading.texts = reading.texts | board.read(f"notes.{reading.name}")
            if len(texts) < self._size and reading.seconds < timing.window:
                return None
            reading.waits = Waits({rank: Note(*json.loads(text)) for rank, text in texts.items()}, self._size)
        stuck = reading.waits.never_ending()
        # The notes are from different moments. They prove it only if no rank has moved by the next round.
        if stuck and reading.suspects is None:
            self._ask(board, stay, note, suspects=stuck)
            return None
        if (seconds := stay.seconds) < timing.due(stay):
            return None
        never_ends = bool(stuck) and stuck == reading.suspects
        reading.findings = reading.waits.findings(seconds, never_ends, timing.is_overdue(seconds))
        reading.since = time.monotonic()
        board.put(_NOTICE, json.dumps([reading.name, reading.findings]))
        self._withdraw(board)
        return reading.findings, True

    def _withdraw(self, board: Board) -> None:
        answered, self._answered = self._answered, None
        if answered is not None:
            board.withdraw(f"notes.{answered.name}", self._rank)

    def _own(
        self, stay: Stay, note: Callable[[], Note], trouble: str, timing: Timing
    ) -> tuple[Findings, bool]:
        return own_findings(self._rank, note(), stay.seconds, trouble, timing.is_overdue(stay.seconds)), True
