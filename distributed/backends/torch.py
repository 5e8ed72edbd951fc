"""torch.distributed: Gloo and NCCL.

Gradients go through the user's process group. The exchange has a Gloo communicator of its own, also
beside NCCL: its data is on the host already, and a Gloo wait can be given up without harm.
"""

import ctypes
import json
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .base import Backend, Launcher, Pending, TransportError, default_device, loopback_interface
from .gradients import Averaging

# The exchange keeps the deadline itself. Gloo's own would destroy the communicator.
_NEVER = timedelta(days=20)

_backends: "weakref.WeakKeyDictionary[Any, TorchBackend]" = weakref.WeakKeyDictionary()


class _Link:
    """The private communicator and the board, both on the job's store. It connects in the background."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        # A store can outlive its process group, so each use of it gets keys of its own.
        prefix = f"instep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        generation = store.add(f"{prefix}/opened/{rank}", 1)
        self.store: Any = dist.PrefixStore(f"{prefix}/{generation}", store)
        self._gloo: Future[Any] = Future()
        self._work: Any = None
        self._closed = False
        threading.Thread(target=self._connect, args=(rank, size), name="instep-connect", daemon=True).start()

    def _connect(self, rank: int, size: int) -> None:
        try:
            store = self.store.clone()
            store.add("arrived", 1)
            pause = 0.001
            while store.add("arrived", 0) < size:
                if self._closed:
                    return
                time.sleep(pause)
                pause = min(2 * pause, 0.2)
            self._gloo.set_result(dist.ProcessGroupGloo(store, rank, size, _NEVER))  # type: ignore[call-arg]
        except RuntimeError as error:
            self._gloo.set_exception(error)

    def start(self, operation: Callable[[Any], Any], result: np.ndarray) -> Pending:
        self._work = None

        def pending(seconds: float) -> np.ndarray | None:
            if self._work is None:
                if not self._gloo.done() and not wait([self._gloo], seconds).done:
                    return None
                # Gloo's threads cannot write to tensors that were made in inference mode.
                with _as_transport_error(), torch.inference_mode(False):
                    self._work = operation(self._gloo.result())
            return result if _finished(self._work, seconds) else None

        return pending

    def close(self) -> None:
        self._closed = True
        if self._work is not None and not self._work.is_completed():
            # Gloo's destructor would wait for the unfinished work, and the process would never exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._gloo.result(), self._work)))


def _finished(work: Any, seconds: float) -> bool:
    try:
        return work.wait(timedelta(seconds=max(seconds, 0.001)))
    except RuntimeError:
        if not work.is_completed():
            return False
    with _as_transport_error():
        return work.wait()


@contextmanager
def _as_transport_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TransportError(str(error).partition("\n")[0]) from error


class TorchBackend(Backend):
    copies_weights = True

    def __init__(self, group: Any) -> None:
        # A strong reference would keep a destroyed group's store, and so its port, in use.
        self._group = weakref.ref(group)
        self._open_link: _Link | None = None
        self.rank, self.size = group.rank(), group.size()
        self.name = "nccl" if "nccl" in str(dist.get_backend_config(group)) else "gloo"
        self.local_rank = _local_rank()
        self.board = self
        weakref.finalize(group, self._close)

    @property
    def device(self) -> torch.device:  # pyright: ignore[reportIncompatibleVariableOverride]
        if self.name != "nccl" or not torch.cuda.is_available():
            return torch.device("cpu")
        # A script that has not picked its GPU is on GPU 0 on every rank.
        return default_device(torch.cuda.current_device() or self.local_rank)

    def gather(self, data: np.ndarray) -> Pending:
        rows = np.empty((self.size, len(data)), np.uint8)
        return self._link().start(
            lambda gloo: gloo.allgather([list(map(torch.from_numpy, rows))], [torch.from_numpy(data)]), rows
        )

    def add(self, data: np.ndarray) -> Pending:
        return self._link().start(lambda gloo: gloo.allreduce([torch.from_numpy(data)]), data)

    def post(self, topic: str, rank: int, text: str) -> None:
        with _as_transport_error():
            self._link().store.append(topic, json.dumps([rank, text]) + "\n")

    def read(self, topic: str) -> dict[int, str]:
        with _as_transport_error():
            store = self._link().store
            return dict(map(json.loads, store.get(topic).splitlines())) if store.check([topic]) else {}

    def average_gradients(self, model: Module, averaging: Averaging) -> Module:
        device_ids = [self.device] if self.device.type == "cuda" else None
        ddp = DistributedDataParallel(
            model,
            device_ids=device_ids,
            process_group=self._group(),
            find_unused_parameters=averaging.find_unused_parameters,
        )
        if averaging.reproducible:
            ddp.register_comm_hook(self._group(), _average_bucket_in_rank_order)
        return ddp

    def _link(self) -> _Link:
        if self._open_link is None:
            group = self._group()
            if group is None:
                raise RuntimeError("This group's process group was destroyed. Call world() for the new one.")
            with _as_transport_error():
                self._open_link = _Link(group.get_group_store(), self.rank, self.size)
        return self._open_link

    def _close(self) -> None:
        if self._open_link is not None:
            self._open_link.close()
            self._open_link = None


def _average_bucket_in_rank_order(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A ring all-reduce sums each element in an order that depends on its place in the bucket."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(group.size())]
    gathered: Any = dist.all_gather(parts, bucket.buffer(), group=group, async_op=True)

    def mean(done: torch.futures.Future[Any]) -> torch.Tensor:
        done.value()
        return reduce(torch.add, parts) / len(parts)

    return gathered.get_future().then(mean)


def _local_rank() -> int:
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"):
        if name in os.environ:
            return int(os.environ[name])
    gpus = torch.cuda.device_count()
    return dist.get_rank() % gpus if gpus else dist.get_rank()


def current() -> Backend | None:
    # A process group of the "xla" kind is a front for XLA's own collectives.
    if dist.is_available() and dist.is_initialized() and dist.get_backend() != "xla":
        return from_group(dist.group.WORLD)
    return None


def from_group(group: object) -> Backend | None:
    if not dist.is_available():
        return None
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of the process group that it was given")
    if not isinstance(group, dist.ProcessGroup):
        return None
    if group not in _backends:
        _backends[group] = TorchBackend(group)
    return _backends[group]


def is_distributed_tensor(value: object) -> bool:
    """Whether it is a DTensor or a ShardedTensor. None can exist before its module is imported."""
    kinds = {
        "torch.distributed.tensor": "DTensor",
        "torch.distributed._shard.sharded_tensor": "ShardedTensor",
    }
    return isinstance(value, tuple(getattr(sys.modules.get(path), name, ()) for path, name in kinds.items()))


def is_shard(value: Any) -> bool:
    """Whether this process holds only a part of that tensor."""
    if not is_distributed_tensor(value):
        return False
    return not hasattr(value, "to_local") or value.to_local().shape != value.shape


class TorchLauncher(Launcher):
    def __init__(self, name: str) -> None:
        self._name = name

    def missing(self, nprocs: int) -> str | None:
        if not (dist.is_available() and dist.is_backend_available(self._name)):
            return f"this build of torch has no {self._name}. Install one that has: https://pytorch.org"
        if self._name == "nccl" and torch.cuda.device_count() < nprocs:
            return f"it takes a GPU for each of the {nprocs} ranks, and there are {torch.cuda.device_count()}"
        return None

    def default_nprocs(self) -> int:
        return max(torch.cuda.device_count(), 1) if self._name == "nccl" else 1

    @contextmanager
    def environments(self, nprocs: int) -> Iterator[list[Mapping[str, str]]]:
        # A file needs no port, and outlives any rank that dies.
        with tempfile.TemporaryDirectory(prefix="instep-") as folder:
            common = {"WORLD_SIZE": str(nprocs), "LOCAL_WORLD_SIZE": str(nprocs)}
            common["INSTEP_STORE"] = os.path.join(folder, "store")
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                common[name] = os.environ.get(name, loopback_interface())
            yield [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nprocs)]

    def join(self) -> None:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if self._name == "nccl":
            torch.cuda.set_device(default_device(int(os.environ.get("LOCAL_RANK", rank))))
        path = os.environ.pop("INSTEP_STORE", None)
        store = dist.FileStore(path, -1) if path else None
        dist.init_process_group(self._name, store=store, rank=rank, world_size=size)

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
