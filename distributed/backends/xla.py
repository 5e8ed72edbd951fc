"""XLA through torch-xla, as a TPU runs it. What CPU replicas need besides is in `xla_cpu`."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ...common.optional import require
from .base import Backend, Launcher, Pending
from .gradients import Averaging

_INSTALL = "pip install torch==2.9.0 torch-xla==2.9.0"
_MOST_BYTES_PER_GATHER = 1 << 24


def xla(module: str = "") -> Any:
    return require(f"torch_xla.{module}".rstrip("."), feature="The xla backend", install=_INSTALL)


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

    def average_gradients(self, model: Module, averaging: Averaging) -> Module:
        def through_the_exchange() -> None:
            self._xla.sync()
            averaging.in_rank_order()

        def all_reduce() -> None:
            gradients = [p.grad for p in averaging.parameters if p.grad is not None]
            self._xm.all_reduce(self._xm.REDUCE_SUM, gradients, scale=1 / self.size)

        if self.size > 1:
            # Only this thread knows which replica it is, so the backward pass must run on it.
            torch.autograd.set_multithreading_enabled(False)
            averaging.after_backward(through_the_exchange if averaging.reproducible else all_reduce)
        self.seed_apart()
        return model

    def seed_apart(self) -> None:
        """torch.manual_seed gives all replicas one seed, and so the same dropout masks."""
        self.set_device_rng_state(
            int(np.random.SeedSequence([torch.initial_seed(), self.rank]).generate_state(1)[0])
        )

    def end_step(self) -> None:
        self._xla.sync()

    def device_rng_state(self) -> int:
        return self._xm.get_rng_state(str(self.device))

    def set_device_rng_state(self, state: Any) -> None:
        self._xm.set_rng_state(state, str(self.device))


def _cpu_replicas() -> Any:
    # That module builds on this one.
    from . import xla_cpu

    return xla_cpu


@cache
def _backend_of(rank: int, size: int) -> XlaBackend:
    on_cpu = xla("runtime").device_type() == "CPU"
    return _cpu_replicas().CpuReplicaBackend(rank, size) if on_cpu else XlaBackend(rank, size)


def current() -> XlaBackend | None:
    # ignite imports torch-xla wherever it is installed, so only a running runtime is a sign of use.
    torch_xla = sys.modules.get("torch_xla")
    if torch_xla is None or not torch_xla._XLAC._xla_runtime_is_initialized():
        return None
    # world_size() would remember 1 for good if it were asked before the replicas are set up.
    if torch_xla._XLAC._xla_get_replication_devices_count() == 0:
        return _backend_of(0, 1)
    return _backend_of(xla("runtime").global_ordinal(), xla("runtime").world_size())


class XlaLauncher(Launcher):
    """Starts replicas as torch_xla.launch does: a process for each chip, and a thread for each device."""

    def missing(self, nprocs: int) -> str | None:
        if importlib.util.find_spec("torch_xla") is None:
            return f"torch-xla is not installed. Run: {_INSTALL}"
        if self._on_tpu() and nprocs != self.default_nprocs():
            return f"a TPU job takes all {self.default_nprocs()} devices of this host, not {nprocs}"
        return None

    def default_nprocs(self) -> int:
        if self._on_tpu():
            return xla("_internal.tpu").num_available_devices()
        return int(os.environ.get("CPU_NUM_DEVICES", 1))

    @contextmanager
    def environments(self, nprocs: int) -> Iterator[list[Mapping[str, str]]]:
        count = xla("_internal.tpu").num_local_processes() if self._on_tpu() else 1
        common = {} if self._on_tpu() else _cpu_replicas().environ(nprocs)
        common["PJRT_LOCAL_PROCESS_COUNT"] = str(count)
        yield [common | {"PJRT_LOCAL_PROCESS_RANK": str(index)} for index in range(count)]

    def join(self) -> None:
        index, count = (int(os.environ[f"PJRT_LOCAL_PROCESS_{name}"]) for name in ("RANK", "COUNT"))
        xla("_internal.pjrt").initialize_multiprocess(index, count)

    def threads(self) -> list[Callable[[], None]]:
        return [partial(self._become, index) for index in range(len(xla().devices()))]

    def _become(self, index: int) -> None:
        xla().device(index)
        if backend := current():
            backend.seed_apart()

    def _on_tpu(self) -> bool:
        return xla("runtime").device_type() == "TPU"
