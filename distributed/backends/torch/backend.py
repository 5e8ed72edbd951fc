"""A process group as a backend.

Gradients go through the user's process group. The exchange has a Gloo communicator of its own, also
beside NCCL: its data is on the host already, and a Gloo wait can be given up without harm.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ..base import Backend, Pending
from ..board import Board
from ..gradients import Averager, Averaging
from ..waits import Wait
from . import network, waits
from .gradients import HookState, ProcessGroupAverager, average_bucket_in_rank_order
from .link import Link
from .meshes import group_of_mesh, is_mesh
from .placement import Placement

# Gloo's all-gather goes round a ring, step by step. A little data is sooner sent straight to each rank.
_MOST_BYTES_SENT_TO_EACH = 1 << 16
_backends: "weakref.WeakKeyDictionary[Any, TorchBackend]" = weakref.WeakKeyDictionary()


class TorchBackend(Backend):
    has_ddp = True

    def __init__(self, group: Any) -> None:
        # A strong reference would keep a destroyed group's store, and so its port, in use.
        self._group = weakref.ref(group)
        self._open_link: Link | None = None
        self.rank, self.size = group.rank(), group.size()
        self._placement = Placement(group)
        self.name = self._placement.backend_name
        self.key = waits.key_of(group)
        weakref.finalize(group, self._close)

    @property
    def device(self) -> torch.device:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._placement.device

    @property
    def local_rank(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._placement.local_rank

    @property
    def board(self) -> Board:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._link().board

    @property
    def is_closed(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._group() not in waits.live_groups()

    @property
    def job(self) -> Backend:
        return current() or self

    @property
    def job_ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self._group())

    def gather(self, data: np.ndarray) -> Pending:
        if self.size * len(data) <= _MOST_BYTES_SENT_TO_EACH:
            return self._link().send_to_each(data)
        rows = np.empty((self.size, len(data)), np.uint8)
        return self._link().start(
            lambda gloo: gloo.allgather([list(map(torch.from_numpy, rows))], [torch.from_numpy(data)]), rows
        )

    def add(self, data: np.ndarray) -> Pending:
        return self._link().start(lambda gloo: gloo.allreduce([torch.from_numpy(data)]), data)

    def collectives_started(self) -> dict[str, int]:
        return waits.collectives_started()

    def wait_of(self, frame: FrameType, is_idle: bool) -> Wait | None:
        return waits.wait_of(frame, is_idle, is_gloo=self.name == "gloo")

    def connection_advice(self) -> str:
        if self._open_link is None or not self._open_link.is_connecting:
            return ""
        return f"\ninstep's own Gloo channel has not connected. {network.ADVICE}"

    def averager(self, model: Module, averaging: Averaging) -> Averager:
        if averaging.reproducible:
            return super().averager(model, averaging)
        return ProcessGroupAverager(averaging, self._group, self.device)

    def ddp(self, model: Module, averaging: Averaging, init_sync: bool) -> DistributedDataParallel:
        device_ids = None if self.device.type == "cpu" else [self.device]
        with _without_sparse_buffers(model):
            ddp = DistributedDataParallel(
                model,
                device_ids=device_ids,
                init_sync=init_sync,
                process_group=self._group(),
                find_unused_parameters=averaging.find_unused_parameters,
            )
        if averaging.reproducible:
            ddp.register_comm_hook(HookState(self._group()), average_bucket_in_rank_order)
        return ddp

    def _link(self) -> Link:
        if self._open_link is None:
            group = self._group()
            if group is None or self.is_closed:
                raise RuntimeError("This group's process group was destroyed. Call world() for the new one.")
            store, devices = group.get_group_store(), network.devices_of(group, dist.group.WORLD)
            self._open_link = Link(store, self.rank, self.size, devices, lambda: not self.is_closed)
        return self._open_link

    def _close(self) -> None:
        if self._open_link is not None:
            self._open_link.close()
            self._open_link = None


@contextmanager
def _without_sparse_buffers(model: Module) -> Iterator[None]:
    """DDP cannot broadcast them. It reads the list of what to ignore only as it is built."""
    sparse = [name for name, buffer in model.named_buffers() if buffer.layout != torch.strided]
    if not sparse:
        yield
        return
    users_own = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [*users_own, *sparse]
    try:
        yield
    finally:
        vars(model)["_ddp_params_and_buffers_to_ignore"] = users_own


def current() -> Backend | None:
    if not dist.is_available() or (group := dist.group.WORLD) is None:
        return None
    if (backend := _backends.get(group)) is not None and backend.name != "xla":
        return backend
    # A process group of the "xla" kind is a front for XLA's own collectives.
    return from_group(group) if dist.get_backend() != "xla" else None


def from_group(group: object) -> Backend | None:
    if not dist.is_available():
        return None
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of the process group that it was given")
    if is_mesh(group):
        group = group_of_mesh(group)
    if not isinstance(group, dist.ProcessGroup):
        return None
    if group not in _backends:
        _backends[group] = TorchBackend(group)
    return _backends[group]
