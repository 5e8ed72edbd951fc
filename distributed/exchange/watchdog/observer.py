"""Sees from another thread where one rank is, and for how long it has been there."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType

from ...backends.base import Backend
from ...backends.waits import JOB, Wait
from ..long_work import long_work_of
from . import frames
from .findings import COLLECTIVES, EXCHANGES, Findings, Note

Frames = Callable[[], dict[int, FrameType]]

_LONGEST_TAG = 300
# Between two looks. A sleeping thread uses less for the signals that it gets.
_IDLE_CPU_SECONDS = 200e-6


@dataclass(eq=False)
class Stay:
    """A stretch of time for which a rank is in one wait, or else starts no collective and takes no step.

    Attributes:
        exchange: Its number, if the wait is in an exchange.
        is_final: That exchange comes after the rank's work.
        findings: The latest, and ``found_after`` how many seconds of the stay they came.
    """

    wait: Wait | None
    since: float = field(default_factory=time.monotonic)
    exchange: int | None = None
    is_final: bool = False
    thread: int = field(default_factory=threading.get_ident)
    findings: Findings | None = None
    found_after: float = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since


class Observer:
    """The rank's thread writes the attributes, and the watchdog's reads them.

    Attributes:
        exchanges: How many it has started, by the key of the group.
        in_exchange: Its stay, while it waits in one.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.exchanges: dict[str, int] = {}
        self.in_exchange: Stay | None = None
        self.stay = Stay(None)
        self._counts: dict[str, int] = {}
        self._seen: object = None
        self._serial, self._is_moving = 0, True
        self._clocks: dict[int, int] = {}
        self._cpu_times: dict[int, float] = {}
        self.follow_this_thread()
        self.forget_steps()

    def follow_this_thread(self) -> None:
        self.thread = threading.current_thread()
        if hasattr(time, "pthread_getcpuclockid"):
            idents = (each.ident for each in (self.thread, threading.main_thread()) if each.ident)
            self._clocks = {ident: time.pthread_getcpuclockid(ident) for ident in idents}

    def forget_steps(self) -> None:
        self._steps, self._iteration_of_step = 0, None

    def count_step(self, frame: FrameType) -> None:
        """So that a rank's count is known after its Engine has ended."""
        self._steps += 1
        self._iteration_of_step = next(iter(frames.iterations(frame)), None)

    def look(self, get_frames: Frames) -> None:
        """Updates `stay`. The stack is read only if the counts have stood still."""
        collectives, exchange = self._backend.collectives_started(), self.in_exchange
        exchanges = dict.fromkeys(collectives, 0) | self.exchanges.copy()
        counts = {COLLECTIVES + key: count for key, count in collectives.items()}
        counts |= {EXCHANGES + key: count for key, count in exchanges.items()}
        progress, wait, busy = (counts, self._steps), None, self._busy_threads()
        if exchange is None and isinstance(self._seen, tuple) and progress == self._seen[0]:
            wait = self._wait(get_frames, busy)
        seen = exchange or (progress, wait)
        self._is_moving = seen != self._seen and exchange is None
        if seen != self._seen:
            self.stay = exchange or Stay(wait)
            self._serial += 1
        self._seen, self._counts = seen, counts

    def note(self, get_frames: Frames) -> Note:
        stay, ident = self.stay, self._ident(get_frames)
        thread = ident if stay.exchange is None else stay.thread
        frame = get_frames().get(thread) if thread is not None else None
        work = long_work_of(thread) if thread is not None else None
        # One look cannot tell a thread that waits from one that passes through.
        wait = None if self._is_moving else stay.wait
        if thread is None or stay.is_final:
            doing, place = f"has finished{self._last_step()}", ""
        else:
            doing, place = self._doing(wait, work, frame) + self._position(frame), frames.place(frame)
        note = Note(
            doing, place, self._counts, self._serial, is_blocked=thread is None, is_long_work=bool(work)
        )
        if wait is None:
            return note

        counted = COLLECTIVES if stay.exchange is None else EXCHANGES
        is_of_all = stay.exchange is not None and wait.group == JOB
        return note._replace(
            is_waiting=True,
            waits_on=wait.group and counted + wait.group,
            is_blocked=wait.is_blocking and not self._has_other_threads(thread, get_frames),
            kind=wait.kind,
            exchange=(stay.exchange or 0, wait.operation[:_LONGEST_TAG]) if is_of_all else None,
        )

    def _ident(self, get_frames: Frames) -> int | None:
        """Of the rank's thread, or None once it has ended. A process goes on in its main thread."""
        ident = self.thread.ident if self.thread.is_alive() else None
        if self._backend.shares_process or (ident and frames.is_working(get_frames().get(ident))):
            return ident
        return threading.main_thread().ident

    def _busy_threads(self) -> set[int]:
        before, self._cpu_times = self._cpu_times, {}
        for ident, clock in self._clocks.items():
            with suppress(OSError):
                self._cpu_times[ident] = time.clock_gettime(clock)
        used = {ident: now - before.get(ident, 0) for ident, now in self._cpu_times.items()}
        return {ident for ident, seconds in used.items() if seconds > _IDLE_CPU_SECONDS}

    def _wait(self, get_frames: Frames, busy: set[int]) -> Wait | None:
        if (ident := self._ident(get_frames)) is None or (frame := get_frames().get(ident)) is None:
            return None
        return self._backend.wait_of(frame, is_idle=ident not in busy)

    def _has_other_threads(self, own: int | None, get_frames: Frames) -> bool:
        """Another thread of the rank could start what the others wait for."""
        if self._backend.shares_process:
            return own != self._ident(get_frames)
        others = (each for each in threading.enumerate() if each.ident != own)
        return any(frames.could_act(each, get_frames().get(each.ident or 0)) for each in others)

    def _doing(self, wait: Wait | None, work: str | None, frame: FrameType | None) -> str:
        if wait is not None:
            return f"waits in {wait.operation[:_LONGEST_TAG]}"
        if work is not None:
            return f"is {work}"
        if frames.waits_for_loader_workers(frame):
            return "is in no collective (no batch from the loader's workers)"
        return "is running" if self._is_moving else "is in no collective"

    def _position(self, frame: FrameType | None) -> str:
        match frames.iterations(frame):
            case [iteration]:
                return f", iteration {iteration}"
            case [outer, *_, inner]:
                return f", iteration {outer} ({inner} of an inner run)"
        is_plain_loop = self._steps and self._iteration_of_step is None
        return f", step {self._steps + 1}" if is_plain_loop else self._last_step()

    def _last_step(self) -> str:
        if self._iteration_of_step is not None:
            return f", after iteration {self._iteration_of_step}"
        return f", after step {self._steps}" if self._steps else ""
