"""Starts the ranks of a job on Gloo or NCCL, and joins one."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants

from ...errors import name_ranks
from ...settings import deadline_seconds
from ..base import Launcher, loopback_interface
from ..board import TransportError, first_line
from ..devices import default_device
from ..joining import SHORTEST_FAULT_SECONDS, Holdup, wait_to_join
from . import network
from .store import Meeting

# torch counts in nanoseconds, which overflow in 292 years.
_LONGEST_TIMEOUT_SECONDS = 1e9
_ADDRESS_ADVICE = "MASTER_ADDR and MASTER_PORT set that address."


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
        _Joining(self._name, rank, size).run()

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()


class _Joining:
    """What ``init_process_group`` does by itself, but safe from the stale keys of torchrun's last attempt."""

    def __init__(self, backend: str, rank: int, size: int) -> None:
        self._backend, self._rank, self._size = backend, rank, size
        self._path = os.environ.pop("INSTEP_STORE", None)
        self._place = self._path or "{}:{}".format(*_address_of_store())
        self._meeting = Meeting(rank, size, lambda: self._is_wanted)
        self._is_wanted, self._have_all_arrived = True, False
        self._is_store_yet_to_start = False
        self._moved_at = time.monotonic()
        default = constants.default_pg_nccl_timeout if backend == "nccl" else None
        seconds = max((default or constants.default_pg_timeout).total_seconds(), deadline_seconds())
        self._timeout = timedelta(seconds=min(seconds, _LONGEST_TIMEOUT_SECONDS))

    def run(self) -> None:
        try:
            wait_to_join(self._rank, self._join, self._holdup, self._timeout.total_seconds())
        except TransportError as error:
            raise RuntimeError(f"Cannot join the job: {error}") from None
        finally:
            self._is_wanted = False

    def _join(self) -> None:
        # Rank 0 may host the store, to which every rank has a few connections.
        network.make_room_for_sockets(self._size * (5 if self._rank == 0 else 1))
        store = self._open_store()
        self._moved_at = time.monotonic()
        self._meeting.enter(store)
        with network.connect_to_store(store) or nullcontext() as connection:
            route = network.Route(connection, self._meeting.store)
        self._meeting.wait_for_all()
        self._moved_at, self._have_all_arrived = time.monotonic(), True
        network.steer_gloo_off_loopback(route.address)
        self._meeting.leave(network.ROUTE_KEY)
        try:
            dist.init_process_group(
                self._backend,
                store=self._meeting.store,
                rank=self._rank,
                world_size=self._size,
                timeout=self._timeout,
            )
        except RuntimeError as error:
            if self._backend != "gloo":
                raise
            raise RuntimeError(
                f"Gloo cannot connect the ranks: {first_line(error)}. {network.ADVICE}"
            ) from error

    def _open_store(self) -> Any:
        if self._path:
            store = dist.FileStore(self._path, -1)
            store.set_timeout(self._timeout)
            return store
        host, port = _address_of_store()
        if self._rank != 0 and not network.is_store_of_torchrun(port):
            self._wait_for_store(host, port)
        return dist.TCPStore(
            host,
            port,
            is_master=self._rank == 0 and not network.is_store_of_torchrun(port),
            timeout=self._timeout,
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )

    def _wait_for_store(self, host: str, port: int) -> None:
        """A host that refuses, or has no name yet, is slow to start. One that is silent is out of reach."""
        while self._is_wanted:
            try:
                socket.create_connection((host, port), SHORTEST_FAULT_SECONDS).close()
            except (ConnectionRefusedError, socket.gaierror):
                self._is_store_yet_to_start, self._moved_at = True, time.monotonic()
            except OSError:
                self._is_store_yet_to_start = False
            else:
                self._is_store_yet_to_start = False
                return
            time.sleep(0.2)
        raise TransportError("the wait was given up")

    def _holdup(self) -> Holdup:
        if self._have_all_arrived:
            return Holdup(f"All ranks have come, but are not connected yet. {network.ADVICE}", self._moved_at)
        if self._meeting.is_store_answering:
            self._moved_at = time.monotonic()
            if self._meeting.store is not None and self._rank != 0:
                return Holdup("Rank 0 names the ranks that have not come.", is_reported_by_another=True)
            return Holdup(f"Missing: {name_ranks(self._meeting.missing if self._rank == 0 else [0])}.")
        if self._is_store_yet_to_start:
            return Holdup(f"Missing: rank 0, or else its store is not at {self._place}. {_ADDRESS_ADVICE}")
        return Holdup(f"The job's store at {self._place} does not answer. {_ADDRESS_ADVICE}", self._moved_at)


def _address_of_store() -> tuple[str, int]:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ValueError(f"Cannot join the job: set {' and '.join(missing)} alike on all ranks")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
