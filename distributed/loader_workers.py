"""What our loaders do inside DataLoader workers: seed each batch, and outlive a preemption notice."""

import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_CAN_TELL_SENDER = hasattr(signal, "sigwaitinfo")


class SeededIndices(list[int]):
    """A batch's indices. A worker unpickles them just before it loads the batch, and that seeds it.

    So augmentation depends on the batch, and not on which worker loads it or what it loaded before.
    """

    def __init__(self, indices: Iterable[int], entropy: list[int]) -> None:
        super().__init__(indices)
        self._entropy = entropy

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._entropy)


def _seed_worker(indices: list[int], entropy: list[int]) -> list[int]:
    if get_worker_info() is not None:
        words = np.random.SeedSequence(entropy).generate_state(3).tolist()
        random.seed(words[0])
        np.random.seed(words[1])
        torch.default_generator.manual_seed(words[2])
    return indices


class WorkerStart:
    """A ``worker_init_fn``. Schedulers signal every process of a job, and torch's workers die of it."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        if _CAN_TELL_SENDER:
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_parent_alone, args=(os.getppid(),), daemon=True).start()
        if self._users_own is not None:
            self._users_own(worker_id)


def _obey_parent_alone(parent: int) -> None:
    """The parent ends its workers with SIGTERM when it exits, and then waits for them."""
    while os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 1)
        if received is not None and received.si_pid == parent:
            break
    os._exit(0)


@contextmanager
def holding_sigterm() -> Iterator[None]:
    """Workers started in this block are safe from their first moment, since they inherit the mask."""
    if not _CAN_TELL_SENDER:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
