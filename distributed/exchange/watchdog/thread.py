"""The one thread of a process that watches its ranks, prints the reports, and ends a job that must end."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ....common.frames import current_frames
from ...backends.base import Backend
from ...errors import describe_error
from .findings import Findings
from .inquiry import Inquiries, Timing
from .observer import Frames, Observer, Stay

_SHORTEST_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.05, 0.5
# For ranks that wait in an exchange to raise, and for all to have read the findings.
_SECONDS_BEFORE_ENDING = 2.0
# A wait may have ended in an error that is still on its way to the launcher.
_SECONDS_BEFORE_FORGETTING = 5.0

_this_thread = threading.local()


class Report(NamedTuple):
    """What a rank tells the `launch` that started it. An empty text takes its last report back."""

    rank: int
    text: str
    ends_job: bool = False


Supervisor = Callable[[Report], None]


class Watchdog:
    """One rank's."""

    def __init__(self, job: Backend) -> None:
        self._job = job
        self.observer = Observer(job)
        self._inquiries = Inquiries(job.board, job.rank, job.size)
        self._supervisor: Supervisor | None = None
        self._told_of: Stay | None = None
        self._ending: Stay | None = None
        self._told_of_at = 0.0
        self.is_running = False

    def follow_this_thread(self) -> None:
        """Called by the rank. It also starts the watchdog, unless that is off."""
        is_followed = self.observer.thread is threading.current_thread()
        if not is_followed or getattr(_this_thread, "watchdog", None) is not self:
            _this_thread.watchdog = self
            self.observer.follow_this_thread()
            self._supervisor = getattr(_this_thread, "supervisor", self._supervisor)
        self.start()

    def start(self) -> None:
        if not self.is_running and (timing := Timing.now()).mode != "off":
            self.is_running = True
            _thread.add(self, timing)

    def stop(self) -> None:
        """Its thread lets go of it at the next tick."""
        self.is_running = False

    def tick(self, get_frames: Frames, timing: Timing) -> None:
        if self._job.is_closed:
            self.stop()
            return
        self.observer.look(get_frames)
        stay = self.observer.stay
        if found := self._inquiries.attend(stay, partial(self.observer.note, get_frames), timing):
            self._take(stay, *found)
        self._forget_if_over(stay)
        # A rank that has moved has raised, and may be saving what it can.
        if (
            stay is self._ending
            and stay.findings
            and stay.seconds - stay.found_after > _SECONDS_BEFORE_ENDING
        ):
            self._ending = None
            self._end(stay.findings)

    def close(self) -> None:
        self._inquiries.close()

    def _take(self, stay: Stay, findings: Findings, must_print: bool) -> None:
        if must_print and not findings.is_excused:
            _print(findings.text)
            if self._supervisor is not None:
                self._told_of = stay
                self._supervisor(Report(self._job.rank, findings.text))
        # Only now, since a rank in an exchange may raise and exit as soon as it sees them.
        stay.found_after, stay.findings = stay.seconds, findings
        if findings.ends_job:
            self._ending = stay

    def _forget_if_over(self, stay: Stay) -> None:
        if stay is self._told_of:
            self._told_of_at = time.monotonic()
        elif self._told_of and time.monotonic() - self._told_of_at > _SECONDS_BEFORE_FORGETTING:
            self._told_of = None
            if self._supervisor is not None:
                self._supervisor(Report(self._job.rank, ""))

    def _end(self, findings: Findings) -> None:
        """Nothing can interrupt a thread that is inside the user's collective."""
        if self._supervisor is not None:
            self._supervisor(Report(self._job.rank, findings.text, ends_job=True))
            return
        _print(f"rank {self._job.rank} exits. {findings.outlook}")
        # The stuck thread may hold the stream's lock.
        (flushing := threading.Thread(target=sys.stdout.flush, daemon=True)).start()
        flushing.join(1)
        os._exit(1)


def watchdog_of(backend: Backend) -> Watchdog:
    """That of the rank to which this group belongs."""
    job = backend.job
    if "watchdog" not in vars(job):
        vars(job)["watchdog"] = Watchdog(job)
    return vars(job)["watchdog"]


@contextmanager
def supervised(job: Backend, supervisor: Supervisor) -> Iterator[None]:
    """For a rank that `launch` has started. It is then for the supervisor to end the job."""
    if job.size == 1:
        yield
        return
    watchdog, is_over = watchdog_of(job), False
    _this_thread.watchdog = None
    _this_thread.supervisor = lambda report: None if is_over else supervisor(report)
    watchdog.observer.forget_steps()
    watchdog.follow_this_thread()
    try:
        yield
    finally:
        is_over = True
        if job.shares_process:
            watchdog.stop()


class _Thread:
    def __init__(self) -> None:
        self._watchdogs: dict[Watchdog, None] = {}
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._has_hooks = self._has_failed = False

    def add(self, watchdog: Watchdog, timing: Timing) -> None:
        with self._lock:
            self._watchdogs[watchdog] = None
            self._timing = timing
            if not self._has_hooks:
                self._has_hooks = True
                atexit.register(self._stop)
                register_optimizer_step_post_hook(_count_step)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="instep-watchdog", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while watchdogs := self._running():
            # The rank itself raises on a bad value, at its next long wait.
            with suppress(ValueError):
                self._timing = Timing.now()
            if self._timing.mode != "off":
                self._tick(watchdogs)
            self._wake.wait(min(max(self._timing.poll, _SHORTEST_TICK_SECONDS), _LONGEST_TICK_SECONDS))

    def _tick(self, watchdogs: list[Watchdog]) -> None:
        get_frames = cache(current_frames)
        for watchdog in watchdogs:
            try:
                watchdog.tick(get_frames, self._timing)
            except Exception as error:
                if not self._has_failed:
                    self._has_failed = True
                    _print(f"the watchdog has failed, and may miss a stuck rank: {describe_error(error)}")
        # They include this frame. In a cycle they would keep the ranks' tensors alive.
        get_frames.cache_clear()

    def _running(self) -> list[Watchdog]:
        """The thread ends with its last watchdog."""
        for stopped in [each for each in self._watchdogs.copy() if not each.is_running]:
            stopped.close()
        with self._lock:
            self._watchdogs = {each: None for each in self._watchdogs if each.is_running}
            if not self._watchdogs:
                self._thread = None
            return list(self._watchdogs)

    def _stop(self) -> None:
        """It must not be inside torch's C++ when the interpreter shuts down."""
        thread = self._thread
        for watchdog in self._watchdogs.copy():
            watchdog.stop()
        self._wake.set()
        if thread is not None:
            thread.join(1)
        self._wake.clear()

    def forget(self) -> None:
        """In a forked child, which has neither the thread nor the rank."""
        self._watchdogs, self._thread = {}, None
        self._lock, self._wake = threading.Lock(), threading.Event()
        vars(_this_thread).clear()


_thread = _Thread()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_thread.forget)


def _count_step(*_: object) -> None:
    if not torch.compiler.is_compiling() and (watchdog := getattr(_this_thread, "watchdog", None)):
        watchdog.observer.count_step(sys._getframe(1))


def _print(text: str) -> None:
    # In one write, so that the lines of two ranks do not mix. The stream may be closed.
    with suppress(OSError, ValueError):
        print(f"instep: {text}\n", end="", file=sys.stderr, flush=True)
