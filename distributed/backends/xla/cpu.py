"""Workarounds for XLA's CPU replicas, which are threads of one process. A TPU takes none of them."""

import os
import threading
from types import FrameType

import numpy as np
from torch.nn import Module

from ..base import Pending
from ..board import MemoryBoard
from ..gradients import Averager, Averaging
from ..waits import Wait
from .backend import XlaBackend


def environ(replicas: int) -> dict[str, str]:
    """A small collective runs on a thread of torch-xla's pool, so each replica needs one there."""
    pool_size = os.environ.get("XLA_THREAD_POOL_SIZE", str(max(replicas, os.cpu_count() or 1)))
    return {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(replicas), "XLA_THREAD_POOL_SIZE": pool_size}


class _Gate:
    """A barrier that a thread may leave and come back to. It opens once all are in it together."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting = 0
        self._openings = 0

    def wait(self, parties: int, seconds: float) -> bool:
        with self._changed:
            opening = self._openings
            self._waiting += 1
            if self._waiting == parties:
                self._waiting = 0
                self._openings += 1
                self._changed.notify_all()
            elif not self._changed.wait_for(lambda: self._openings > opening, seconds):
                self._waiting -= 1
            return self._openings > opening


# A process has one set of replicas, and these belong to all of them.
_gate = _Gate()
_board = MemoryBoard()


class CpuReplicaBackend(XlaBackend):
    board = _board

    def __init__(self, rank: int, size: int) -> None:
        # Under torch_xla.launch this is in time, unless a graph has run already.
        os.environ.update(environ(size))
        super().__init__(rank, size)

    def gather(self, data: np.ndarray) -> Pending:
        """A replica that waits 15 s inside a collective kills the process, so they wait outside it."""
        started: Pending | None = None

        def pending(seconds: float) -> np.ndarray | None:
            nonlocal started
            if started is None:
                self._finish_own_work()
                if not _gate.wait(self.size, seconds):
                    return None
                started = XlaBackend.gather(self, data)
            return started(seconds)

        return pending

    def _finish_own_work(self) -> None:
        """A long graph still to run would make this replica late after it has passed the gate."""
        seed = self.device_rng_state()
        self._xla.sync(wait=True)
        self.set_device_rng_state(seed)

    def wait_of(self, frame: FrameType, is_idle: bool) -> Wait | None:
        """The report must come before XLA kills the process."""
        return (wait := super().wait_of(frame, is_idle)) and wait._replace(report_within=10)

    def averager(self, model: Module, averaging: Averaging) -> Averager:
        """XLA's all-reduce aborts on CPU replicas, as does any collective inside the training graph."""
        return super().averager(model, averaging._replace(reproducible=True))
