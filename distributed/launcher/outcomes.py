"""How one rank's call ended, and what that means for the job."""

import contextvars
import pickle
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from ..discovery import channel_of, running_backend
from ..errors import (
    DeadlineError,
    JobExit,
    MismatchError,
    OutOfStepError,
    RankFailedError,
    RankLostError,
    describe_error,
    shortened,
    table_by_rank,
)
from ..exchange.channel import Channel
from ..exchange.watchdog import Report, supervised

_GRACE_SECONDS = 3.0


def is_in_step(channel: Channel) -> bool:
    """False after a deadline or a death, and if the job's process group was destroyed."""
    return channel.broken_by is None and channel.backend is running_backend()


def run_in_step(call: Callable[[], Any]) -> Any:
    """Runs one rank's part of a job. The others hear if it raises, or ends while they expect more."""
    channel, result, agreed_exit = channel_of(None), None, None
    if channel.size > 1:
        channel.start_watchdog()
    with channel.guard("the launched function"):
        try:
            result = call()
        except JobExit as request:
            agreed_exit = request
        except SystemExit as request:
            if request.code:
                raise
    if is_in_step(channel):
        channel.gather("the end of the launched function", has_deadline=False)
    if agreed_exit is not None:
        raise agreed_exit
    return result


@dataclass
class Outcome:
    rank: int
    result: Any = None
    error: BaseException | None = None
    summary: str | None = None
    trace: str = ""
    is_reusable: bool = False
    agreed_exit: JobExit | None = None

    @staticmethod
    def of(call: Callable[[], Any], tell: Callable[[Report], None]) -> "Outcome":
        """``tell`` takes the watchdog's reports to the launcher, from another thread."""
        channel = channel_of(None)
        outcome = Outcome(channel.rank)
        try:
            with supervised(channel.backend, tell):
                # Nothing that the call keeps in context variables reaches the next call.
                outcome.result = contextvars.Context().run(run_in_step, call)
            outcome.is_reusable = is_in_step(channel)
        except JobExit as request:
            outcome.agreed_exit, outcome.is_reusable = JobExit(request.code), is_in_step(channel)
        except BaseException as error:
            outcome.fail(error)
        return outcome

    def fail(self, error: BaseException) -> None:
        self.result, self.error, self.summary = None, error, describe_error(error)
        self.trace = "".join(traceback.format_exception(error))

    def to_bytes(self) -> bytes:
        try:
            pickle.loads(cloudpickle.dumps(self.error))
        except Exception:
            self.error = None
        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            self.fail(TypeError(f"The function's result cannot be pickled: {error}"))
            return cloudpickle.dumps(self)


class Outcomes:
    """Collects them. After the first fault the other ranks get a moment to report what they saw."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._arrived: list[Outcome] = []
        self._deaths: list[str] = []
        self._faulted_at: float | None = None
        self._report: Report | None = None

    def add(self, news: Outcome | Report) -> None:
        if isinstance(news, Report):
            self._add_report(news)
            return
        self._arrived.append(news)
        if news.summary is not None:
            self._faulted_at = self._faulted_at or time.monotonic()

    def add_death(self, text: str) -> None:
        self._deaths.append(text)
        self._faulted_at = self._faulted_at or time.monotonic()

    def _add_report(self, report: Report) -> None:
        # After a fault, the ranks are no longer where they were stuck.
        if self._is_ended() or (self._faulted_at is not None and self._report is not None):
            return
        if report.text:
            self._report = report
        elif self._report is not None and self._report.rank == report.rank:
            self._report = None

    def _is_ended(self) -> bool:
        return self._report is not None and self._report.ends_job

    def _with_report(self, message: str) -> str:
        """Unless the error of an exchange has the same table."""
        if self._report is None or self._report.text.partition("\n")[2].rpartition("\n")[0] in message:
            return message
        return f"{message.rstrip()}\n\nThe watchdog's last report: {self._report.text}"

    def are_complete(self) -> bool:
        if self._is_ended():
            return True
        if self._faulted_at is not None and time.monotonic() - self._faulted_at > _GRACE_SECONDS:
            return True
        return len(self._arrived) + len(self._deaths) >= self._expected

    def are_reusable(self) -> bool:
        is_sound = self._faulted_at is None and not self._is_ended()
        return is_sound and all(outcome.is_reusable for outcome in self._arrived)

    def results(self) -> list[Any]:
        failures = [outcome for outcome in self._arrived if outcome.summary is not None]
        if self._deaths:
            seen = table_by_rank({outcome.rank: str(outcome.summary) for outcome in failures})
            message = "; ".join(self._deaths) + (f". The others then stopped with:{seen}" if seen else "")
            raise RankLostError(self._with_report(message))
        if failures:
            first = _most_telling(failures)
            kind, summary = RankFailedError, str(first.summary)
            if isinstance(first.error, OutOfStepError):
                # The trace ends with its table of ranks, which the summary would print again.
                kind, summary = type(first.error), shortened(summary)
            message = f"Rank {first.rank} failed: {summary}\n\nOn rank {first.rank}:\n{first.trace}"
            raise kind(self._with_report(message)) from first.error
        if self._report is not None and self._report.ends_job:
            raise DeadlineError(self._report.text[0].upper() + self._report.text[1:])
        for outcome in self._arrived:
            if outcome.agreed_exit is not None:
                raise outcome.agreed_exit
        return [outcome.result for outcome in sorted(self._arrived, key=lambda outcome: outcome.rank)]


def _most_telling(failures: list[Outcome]) -> Outcome:
    """What went wrong first is an error of the user's, if there is one. The rest are echoes."""
    first = min(failures, key=lambda outcome: isinstance(outcome.error, OutOfStepError))
    if not isinstance(first.error, MismatchError):
        return first
    # All ranks have the same table, but only a rank in a metric or a handler adds the cure to it.
    alike = (outcome for outcome in failures if str(outcome.summary).startswith(str(first.summary)))
    return max(alike, key=lambda outcome: len(str(outcome.summary)))
