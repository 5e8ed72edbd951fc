"""Lets the workers of our loaders outlive a preemption notice."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
def holding_sigterm(loader: DataLoader[Any]) -> Iterator[None]:
    """Workers started in this block are safe from their first moment, since they inherit the mask."""
    method = (
        (loader.multiprocessing_context or multiprocessing).get_start_method() if loader.num_workers else None
    )
    # A fork server would hand the mask on to every process that the user starts later.
    if not _CAN_TELL_SENDER or method not in ("fork", "spawn"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _notices())
    try:
        if method == "spawn":
            # The first spawn starts this helper process, and doing so unblocks SIGTERM.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, _notices())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
