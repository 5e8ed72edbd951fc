"""XLA through torch-xla, as a TPU runs it. What CPU replicas need besides is in `cpu`."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ....common.optional import require
from ..base import Backend, Pending
from ..gradients import Averager, Averaging
from ..waits import Wait
from . import waits
from .gradients import GraphAverager, HostAverager

INSTALL = "pip install torch==2.9.0 torch-xla==2.9.0"
_MOST_BYTES_PER_GATHER = 1 << 24
_one_replica_at_a_time = threading.Lock()


def xla(module: str = "") -> Any:
    return require(f"torch_xla.{module}".rstrip("."), feature="The xla backend", install=INSTALL)


class XlaBackend(Backend):
    name = "xla"

    def __init__(self, rank: int, size: int) -> None:
        self._xla, self._xm = xla(), xla("core.xla_model")
        self.rank, self.size = rank, size
        self.local_rank = xla("runtime").local_ordinal()
        self.device = self._xla.device()
        self.shares_process = size > 1 and xla("runtime").addressable_device_count() > 1
        # A sync that finds no tensor locks device 0 instead, which deadlocks if that is in a collective.
        self._always_alive = torch.zeros(1).to(self.device)
        # item() falls back to the CPU, and torch-xla enters each operation that does in a table that has
        # no lock. Replicas of one process that both come to their first item() can crash it.
        if self.shares_process:
            with _one_replica_at_a_time:
                self._always_alive.item()

    def gather(self, data: np.ndarray) -> Pending:
        # Every new length is compiled anew, so there are only powers of two.
        padded = np.zeros(1 << (len(data) - 1).bit_length(), np.uint8)
        padded[: len(data)] = data
        with self._own_graph(), torch.inference_mode(False):
            gathered = self._xm.all_gather(
                torch.from_numpy(padded).to(self.device),
                pin_layout=False,
                channel_id=1,
                use_global_device_ids=True,
                groups=[list(range(self.size))],
            )
        # Fetching blocks until every rank has arrived, and nothing can interrupt it.
        rows: Future[np.ndarray] = Future()

        def fetch() -> None:
            try:
                rows.set_result(gathered.cpu().numpy().reshape(self.size, -1)[:, : len(data)])
            except RuntimeError as error:
                rows.set_exception(error)

        threading.Thread(target=fetch, name="instep-fetch", daemon=True).start()
        return lambda seconds: rows.result() if wait([rows], seconds).done else None

    def add(self, data: np.ndarray) -> Pending:
        """Gathers piece by piece and sums on the host, which is exact whatever the device's integers."""
        length = max(_MOST_BYTES_PER_GATHER // (8 * self.size), 1)
        pieces = [data[start : start + length] for start in range(0, len(data), length)]
        gathering: Pending | None = None

        def pending(seconds: float) -> np.ndarray | None:
            nonlocal gathering
            while pieces:
                gathering = gathering or self.gather(pieces[-1].view(np.uint8))
                if (rows := gathering(seconds)) is None:
                    return None
                pieces.pop()[:] = np.ascontiguousarray(rows).view(np.int64).sum(axis=0)
                gathering = None
            return data

        return pending

    @contextmanager
    def _own_graph(self) -> Iterator[None]:
        """Runs a collective apart from the user's graph. Each sync moves the seed, so it is put back."""
        seed = self.device_rng_state()
        self._xla.sync()
        yield
        self._xla.sync()
        self.set_device_rng_state(seed)

    def wait_of(self, frame: FrameType, is_idle: bool) -> Wait | None:
        return waits.wait_of(frame, is_idle)

    def averager(self, model: Module, averaging: Averaging) -> Averager:
        # Only this thread knows which replica it is, so the backward pass must run on it.
        torch.autograd.set_multithreading_enabled(False)
        if averaging.reproducible:
            return HostAverager(averaging, self._xla)
        return GraphAverager(averaging, self._xm, self.size)

    def seed_device(self, seed: int | None) -> None:
        """torch.manual_seed gives all replicas one seed, and so the same dropout masks."""
        if seed is None:
            seed = int(np.random.SeedSequence([torch.initial_seed(), self.rank]).generate_state(1)[0])
        self.set_device_rng_state(seed)

    def end_step(self) -> None:
        self._xla.sync()

    def device_rng_state(self) -> int:
        return self._xm.get_rng_state(str(self.device))

    def set_device_rng_state(self, state: Any) -> None:
        self._xm.set_rng_state(state, str(self.device))
