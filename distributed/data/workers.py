"""Lets the workers of our loaders outlive a preemption notice."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader

_CAN_TELL_SENDER = hasattr(signal, "sigwaitinfo")


class WorkerStart:
    """A ``worker_init_fn``. Schedulers signal every process of a job, and torch's workers die of it."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        # Only an inherited mask covers every thread. Without it, the parent's SIGTERM could get lost.
        if _CAN_TELL_SENDER and signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []):
            # Unlike SIG_IGN, a handler that does nothing is not passed on to programs that a worker runs.
            for number in _notices():
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _notices() - {signal.SIGTERM})
            threading.Thread(target=_obey_parent_alone, args=(os.getppid(),), daemon=True).start()
        if self._users_own is not None:
            self._users_own(worker_id)


def _notices() -> set[signal.Signals]:
    return {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def _obey_parent_alone(parent: int) -> None:
    """The parent ends its workers with SIGTERM when it exits, and then waits for them."""
    while os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 1)
        if received is not None and received.si_pid == parent:
            break
    os._exit(0)


@contextmanager
def protecting_workers(loader: DataLoader[Any]) -> Iterator[None]:
    """Workers that the loader starts in this block are safe from their first moment."""
    if not (_CAN_TELL_SENDER and loader.num_workers):
        yield
        return
    chosen = loader.multiprocessing_context
    method = (chosen or multiprocessing).get_start_method()
    # A fork server, the default from Python 3.14, would hand the mask on to the user's later processes.
    if method == "forkserver" and _notices_are_handled():
        if chosen is None:
            # It is slower to start, but asks nothing more of the data set.
            loader.multiprocessing_context = method = "spawn"
        else:
            warnings.warn(
                "Loader workers that a fork server starts die if the whole job is signalled, and the run "
                'then fails before Preemption can save it. Pass multiprocessing_context="fork" or "spawn".',
                stacklevel=1,
            )
    try:
        with _blocking_notices(method) if method in ("fork", "spawn") else nullcontext():
            yield
    finally:
        loader.multiprocessing_context = chosen


def _notices_are_handled() -> bool:
    handlers = map(signal.getsignal, _notices())
    return any(callable(each) and each is not signal.default_int_handler for each in handlers)


@contextmanager
def _blocking_notices(method: str) -> Iterator[None]:
    """A new process inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _notices())
    try:
        if method == "spawn":
            # The first spawn starts this helper process, and doing so unblocks SIGTERM.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, _notices())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
