"""Starts the ranks of a job on Gloo or NCCL."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ..base import Launcher, loopback_interface
from ..devices import default_device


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
