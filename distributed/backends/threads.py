"""Ranks as threads of one process: large worlds for tests, with no network."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from .base import Backend, Launcher, Pending
from .board import MemoryBoard


class _ThisThread(threading.local):
    backend: Backend | None = None


_this_thread = _ThisThread()


@dataclass
class _Operation:
    result: np.ndarray
    arrived: int = 0
    finished: threading.Event = field(default_factory=threading.Event)


class _Hub:
    """Where the threads of one world meet."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.board = MemoryBoard()
        self._lock = threading.Lock()
        self._open: _Operation | None = None

    def contribute(self, data: np.ndarray, row: int | None) -> Pending:
        """Puts ``data`` in that row of the result, or adds it to the result if there is no row."""
        with self._lock:
            if self._open is None:
                shape = data.shape if row is None else (self.size, len(data))
                self._open = _Operation(np.zeros(shape, data.dtype))
            operation = self._open
            if row is None:
                operation.result += data
            else:
                operation.result[row] = data
            operation.arrived += 1
            if operation.arrived == self.size:
                self._open = None
                operation.finished.set()
        return lambda seconds: operation.result if operation.finished.wait(seconds) else None


class ThreadsBackend(Backend):
    name = "threads"
    device = torch.device("cpu")
    shares_process = True

    def __init__(self, hub: _Hub, rank: int) -> None:
        self._hub = hub
        self.rank = self.local_rank = rank
        self.size = hub.size
        self.board = hub.board

    def gather(self, data: np.ndarray) -> Pending:
        return self._hub.contribute(data, self.rank)

    def add(self, data: np.ndarray) -> Pending:
        pending = self._hub.contribute(data, None)
        # Each rank gets a sum of its own, which it is free to change.
        return lambda seconds: None if (total := pending(seconds)) is None else total.copy()


def current() -> Backend | None:
    return _this_thread.backend


def new_world(size: int) -> list[Callable[[], None]]:
    """For each rank, the function that makes a new thread that rank."""
    hub = _Hub(size)
    return [partial(setattr, _this_thread, "backend", ThreadsBackend(hub, rank)) for rank in range(size)]


class ThreadsLauncher(Launcher):
    @contextmanager
    def environments(self, nprocs: int) -> Iterator[list[Mapping[str, str]]]:
        yield [{"INSTEP_THREADS": str(nprocs)}]

    def join(self) -> None:
        self._size = int(os.environ["INSTEP_THREADS"])

    def threads(self) -> list[Callable[[], None]]:
        return new_world(self._size)
