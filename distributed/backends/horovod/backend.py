"""Horovod. Tensors are named, so they never pair with the user's, and polled, so a wait can end."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ...errors import RankLostError
from ..base import Backend, Pending
from ..board import Board, RemoteBoard, TransportError
from ..devices import default_device
from ..gradients import Averager, Averaging
from ..waits import GRADIENT_AVERAGING, JOB, Wait, module_of, package_of, stack
from .board import open_board
from .gradients import HorovodAverager
from .runtime import hvd, shutdowns

_AVERAGERS = (HorovodAverager.__module__, "horovod.torch.optimizer")

# Horovod has one rank in a process. These last until it is shut down.
_backends: dict[tuple[Any, int], "HorovodBackend"] = {}
_own_handles: set[int] = set()


class HorovodBackend(Backend):
    name = "horovod"

    def __init__(self, process_set: Any) -> None:
        self._hvd = hvd()
        self._process_set = process_set
        self._prefix = f"instep.{process_set.process_set_id}"
        self._models = 0
        self.rank, self.size = process_set.rank(), process_set.size()
        self.local_rank = self._hvd.local_rank()
        self.key = str(process_set.process_set_id or JOB)
        # The elastic launcher empties its server at each restart, and brings ranks that have seen none.
        attempt = 0 if os.environ.get("HOROVOD_ELASTIC") == "1" else shutdowns.count
        self._scope = f"{self._prefix}.{self.size}.{attempt}"
        self._board: RemoteBoard | None = None
        shutdowns.before_next(self._close)

    @property
    def device(self) -> torch.device:  # pyright: ignore[reportIncompatibleVariableOverride]
        return default_device(self.local_rank)

    @property
    def board(self) -> Board | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        if self._board is None and not self.is_closed:
            self._board = open_board(self._scope, self.size)
        return self._board

    @property
    def job(self) -> Backend:
        return current() or self

    def gather(self, data: np.ndarray) -> Pending:
        return self._start(self._hvd.allgather_async, data[None], name=f"{self._prefix}.gather")

    def add(self, data: np.ndarray) -> Pending:
        return self._start(self._hvd.allreduce_async_, data, name=f"{self._prefix}.add", op=self._hvd.Sum)

    def _start(self, operation: Callable[..., int], data: np.ndarray, **options: Any) -> Pending:
        if self.is_closed:
            raise RuntimeError(
                "Horovod has been shut down since this group was made. Call world() for the new one, and "
                "parallelize again."
            )
        with self._as_transport_error(), torch.inference_mode(False):
            handle = operation(torch.from_numpy(data), process_set=self._process_set, **options)
        _own_handles.add(handle)

        def pending(seconds: float) -> np.ndarray | None:
            start = time.monotonic()
            with self._as_transport_error():
                while not self._hvd.poll(handle):
                    waited = time.monotonic() - start
                    if waited >= seconds:
                        return None
                    time.sleep(min(0.0001 + waited / 10, 0.01))
                _own_handles.discard(handle)
                return self._hvd.synchronize(handle).numpy()

        return pending

    @contextmanager
    def _as_transport_error(self) -> Iterator[None]:
        try:
            yield
        except (self._hvd.mpi_ops.HorovodInternalError, ValueError) as error:
            raise TransportError(str(error).partition(". ")[0]) from error

    def averager(self, model: Module, averaging: Averaging) -> Averager:
        # Horovod fuses whichever gradients are ready, so the order of its sums changes from run to run.
        if averaging.reproducible:
            return super().averager(model, averaging)
        self._models += 1
        return HorovodAverager(model, averaging, self._process_set, f"{self._prefix}.{self._models}")

    def collectives_started(self) -> dict[str, int]:
        """Horovod pairs by name and keeps no count. A rank with none under way is behind one with some."""
        return {JOB: int(bool(self._hvd.mpi_ops._handle_map.copy().keys() - _own_handles))}

    def wait_of(self, frame: FrameType, is_idle: bool) -> Wait | None:
        if (module_of(frame), frame.f_code.co_name) != ("horovod.torch.mpi_ops", "synchronize"):
            return None
        if any(module_of(each) in _AVERAGERS for each in stack(frame)):
            operation = GRADIENT_AVERAGING
        else:
            *_, call = takewhile(lambda each: package_of(each) in ("horovod", "torch"), stack(frame))
            operation = f"hvd.{call.f_code.co_name}"
        # With process sets, a rank that has nothing under way may just be no member.
        return Wait(operation, is_blocking=self._has_one_set(), progress=frame.f_locals["handle"])

    def _has_one_set(self) -> bool:
        # It fails if Horovod is shutting down.
        with suppress(ValueError, RuntimeError):
            return len(self._hvd.mpi_ops._basics._get_process_set_ids_and_ranks()) == 1
        return False

    def lost_error(self, text: str) -> RankLostError:
        return _lost_error_of_horovod()(text)

    def _close(self) -> None:
        self.is_closed = True
        _backends.clear()
        _own_handles.clear()
        if self._board is not None:
            self._board.close()


@cache
def _lost_error_of_horovod() -> type[RankLostError]:
    """``hvd.elastic.run`` starts again on Horovod's own error alone."""

    def reduce(error: RankLostError) -> tuple[Any, ...]:
        return RankLostError, error.args

    bases = RankLostError, hvd().mpi_ops.HorovodInternalError
    return type("RankLostError", bases, {"__module__": RankLostError.__module__, "__reduce__": reduce})


def current() -> Backend | None:
    loaded = sys.modules.get("horovod.torch")
    return from_group(loaded.global_process_set) if loaded and loaded.is_initialized() else None


def from_group(group: Any) -> Backend | None:
    loaded = sys.modules.get("horovod.torch")
    if loaded is None or not isinstance(group, loaded.ProcessSet):
        return None
    if group.process_set_id is None:
        raise ValueError(f"{group} is not registered. Pass it to hvd.init(process_sets=...).")
    if group is not loaded.global_process_set and not group.included():
        raise ValueError(f"Rank {loaded.rank()} is not a member of the process set that it was given")
    if (key := (group, group.process_set_id)) not in _backends:
        _backends[key] = HorovodBackend(group)
    return _backends[key]
