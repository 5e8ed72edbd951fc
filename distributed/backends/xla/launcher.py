"""Starts XLA's replicas."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from ..base import Launcher
from . import cpu
from .backend import INSTALL, xla
from .discovery import current


class XlaLauncher(Launcher):
    """Starts replicas as torch_xla.launch does: a process for each chip, and a thread for each device."""

    def missing(self, nprocs: int) -> str | None:
        if importlib.util.find_spec("torch_xla") is None:
            return f"torch-xla is not installed. Run: {INSTALL}"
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
        common = {} if self._on_tpu() else cpu.environ(nprocs)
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
            backend.seed_device(None)

    def _on_tpu(self) -> bool:
        return xla("runtime").device_type() == "TPU"
