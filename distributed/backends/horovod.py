"""Horovod. Tensors are named, so they never pair with the user's, and polled, so a wait can end."""

import http.client
import importlib.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ...common.optional import require
from .base import Backend, Launcher, Pending, TransportError, loopback_interface
from .devices import default_device
from .gradients import AllReduceAverager, Averager, Averaging, Numbered, sparse_parameters

_INSTALL = "scripts/build_horovod.sh (in instep's repository)"


def _hvd() -> Any:
    return require("horovod.torch", feature="The horovod backend", install=_INSTALL)


class _RendezvousBoard:
    """Notes on the key-value server at which the ranks of Horovod's Gloo controller met."""

    def __init__(self, scope: str, size: int) -> None:
        self._address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
        self._port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
        self._scope = scope
        self._size = size

    def post(self, topic: str, rank: int, text: str) -> None:
        self._request("PUT", f"{topic}.{rank}", text.encode(errors="replace"))
        self._request("PUT", topic, b"posted")

    def read(self, topic: str) -> dict[int, str]:
        if self._request("GET", topic) is None:
            return {}
        notes = {rank: self._request("GET", f"{topic}.{rank}") for rank in range(self._size)}
        return {rank: note.decode() for rank, note in notes.items() if note is not None}

    def _request(self, method: str, key: str, body: bytes | None = None) -> bytes | None:
        try:
            with closing(http.client.HTTPConnection(self._address, self._port, timeout=5)) as connection:
                connection.request(method, f"/{self._scope}/{key}", body)
                response = connection.getresponse()
                return response.read() if response.status == 200 else None
        except (OSError, http.client.HTTPException) as error:
            raise TransportError(str(error)) from error


class HorovodBackend(Backend):
    name = "horovod"

    def __init__(self, process_set: Any) -> None:
        self._hvd = _hvd()
        self._process_set = process_set
        self._prefix = f"instep.{process_set.process_set_id}"
        self._models = 0
        self.rank, self.size = process_set.rank(), process_set.size()
        self.local_rank = self._hvd.local_rank()
        self.device = default_device(self.local_rank)
        if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
            self.board = _RendezvousBoard(self._prefix, self.size)

    def gather(self, data: np.ndarray) -> Pending:
        return self._start(self._hvd.allgather_async, data[None], name=f"{self._prefix}.gather")

    def add(self, data: np.ndarray) -> Pending:
        return self._start(self._hvd.allreduce_async_, data, name=f"{self._prefix}.add", op=self._hvd.Sum)

    def _start(self, operation: Callable[..., int], data: np.ndarray, **options: Any) -> Pending:
        with self._as_transport_error(), torch.inference_mode(False):
            handle = operation(torch.from_numpy(data), process_set=self._process_set, **options)

        def pending(seconds: float) -> np.ndarray | None:
            start = time.monotonic()
            with self._as_transport_error():
                while not self._hvd.poll(handle):
                    waited = time.monotonic() - start
                    if waited >= seconds:
                        return None
                    time.sleep(min(0.0001 + waited / 10, 0.01))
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
        return _HorovodAverager(model, averaging, self._process_set, f"{self._prefix}.{self._models}")


class _HorovodAverager(AllReduceAverager):
    """Sends each gradient as soon as it is ready."""

    def __init__(self, model: Module, averaging: Averaging, process_set: Any, prefix: str) -> None:
        super().__init__(averaging)
        self._hvd, self._model = _hvd(), weakref.ref(model)
        self._process_set, self._prefix = process_set, prefix
        self._handles: dict[torch.Tensor, int] = {}

    def start(self, parameter: torch.Tensor, number: int) -> None:
        if parameter in self._handles:
            raise RuntimeError(
                "A gradient changed while Horovod was averaging it. If its parameter is used both inside "
                "and outside activation checkpointing, pass use_reentrant=False to that."
            )
        gradient = parameter.grad
        if gradient is not None and not gradient.is_sparse and self._can_reduce(parameter):
            self._handles[parameter] = self._hvd.allreduce_async_(
                gradient.contiguous(), name=f"{self._prefix}.{number}", process_set=self._process_set
            )

    def finish(self, parameters: Numbered) -> None:
        super().finish(parameters)
        # As Horovod's own optimizer does, with the model's parameters that no rank used.
        unused = {each for each in parameters if each.requires_grad and each.grad is None}
        if unused and (model := self._model()) is not None:
            for parameter in unused.intersection(model.parameters()) - sparse_parameters(model):
                parameter.grad = torch.zeros_like(parameter)

    def _count(self, flags: torch.Tensor) -> torch.Tensor:
        name = f"{self._prefix}.count"
        return self._hvd.allreduce_(flags, name=name, op=self._hvd.Sum, process_set=self._process_set)

    def _can_reduce(self, parameter: torch.Tensor) -> bool:
        return parameter.dtype in (torch.float16, torch.float32, torch.float64)

    def _all_reduce(self, parameters: Numbered) -> None:
        for parameter, number in parameters.items():
            if parameter not in self._handles:
                self.start(parameter, number)
        while self._handles:
            parameter, handle = self._handles.popitem()
            mean = self._hvd.synchronize(handle)
            if parameter.grad is not None and mean is not parameter.grad:
                parameter.grad.copy_(mean)


@cache
def _backend_of(process_set: Any, process_set_id: int) -> Backend:
    return HorovodBackend(process_set)


def current() -> Backend | None:
    hvd = sys.modules.get("horovod.torch")
    return from_group(hvd.global_process_set) if hvd and hvd.is_initialized() else None


def from_group(group: Any) -> Backend | None:
    hvd = sys.modules.get("horovod.torch")
    if hvd is None or not isinstance(group, hvd.ProcessSet):
        return None
    if group.process_set_id is None:
        raise ValueError(f"{group} is not registered. Pass it to hvd.init(process_sets=...).")
    if group is not hvd.global_process_set and not group.included():
        raise ValueError(f"Rank {hvd.rank()} is not a member of the process set that it was given")
    return _backend_of(group, group.process_set_id)


class HorovodLauncher(Launcher):
    def missing(self, nprocs: int) -> str | None:
        return None if importlib.util.find_spec("horovod") else f"Horovod is not installed. Run: {_INSTALL}"

    def default_nprocs(self) -> int:
        return max(torch.cuda.device_count(), 1)

    @contextmanager
    def environments(self, nprocs: int) -> Iterator[list[Mapping[str, str]]]:
        """What horovodrun gives its workers, but with a server that listens on loopback alone."""
        rendezvous = require("horovod.runner.http.http_server", feature="launch", install=_INSTALL)
        with rendezvous.RendezvousHTTPServer(("127.0.0.1", 0), rendezvous.RendezvousHandler, 0) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            common = {
                "CONTROLLER": "gloo",
                "CPU_OPERATIONS": "gloo",
                "GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
                "GLOO_RENDEZVOUS_PORT": server.server_address[1],
                "GLOO_IFACE": loopback_interface(),
                "HOSTNAME": "127.0.0.1",
                "SIZE": nprocs,
                "LOCAL_SIZE": nprocs,
                "CROSS_RANK": 0,
                "CROSS_SIZE": 1,
            }
            settings = [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(nprocs)]
            try:
                yield [{f"HOROVOD_{key}": str(value) for key, value in own.items()} for own in settings]
            finally:
                server.shutdown()

    def join(self) -> None:
        hvd = _hvd()
        hvd.init()
        if torch.cuda.is_available():
            torch.cuda.set_device(default_device(hvd.local_rank()))

    def leave(self) -> None:
        _hvd().shutdown()
        _backend_of.cache_clear()
