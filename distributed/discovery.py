"""Finds the running job, and the channel behind whatever was passed as ``group=``."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from .backends import horovod, threads, xla
from .backends import torch as torch_backend
from .backends.base import Backend
from .backends.launcher_variables import claim_for_this_process
from .backends.single import SingleBackend
from .backends.torch.meshes import group_of_mesh, is_mesh
from .exchange.channel import Channel
from .group import Group

GroupLike = Any
"""A `Group`, a torch process group, a DeviceMesh of one dimension, a Horovod process set, or None.

None stands for `world()`.
"""


class _Local(Group):
    """Looks its rank up at each use, so it can be made before the job starts, and be pickled."""

    def __init__(self) -> None:
        pass

    @property
    def _channel(self) -> Channel:  # pyright: ignore[reportIncompatibleVariableOverride]
        return Channel(SingleBackend(running_backend()))


def world() -> Group:
    """Returns the `Group` of all ranks in the running job, or of this process alone if there is no job.

    It finds a job that was set up by `launch`, ``init_process_group``, ``hvd.init()`` or torch-xla. It warns
    if ``WORLD_SIZE`` or ``HOROVOD_SIZE`` shows that this process belongs to a job that it has not joined.

    It never communicates. Reading the group's ``rank`` or ``size`` makes no CUDA call, so a forked
    DataLoader worker may do that.

    Example:
        >>> world().rank, world().size
        (0, 1)
    """
    if backend := running_backend():
        return _group_of(backend)
    size = os.environ.get("WORLD_SIZE") or os.environ.get("HOROVOD_SIZE")
    if size not in (None, "1"):
        warnings.warn(
            f"This process is one of {size}, but has not joined their job, so it works alone. "
            "Call launch(), init_process_group() or hvd.init() first, or pass group=local().",
            stacklevel=1,
        )
    return local()


def local() -> Group:
    """Returns the `Group` of this rank alone, whose operations never wait for other ranks.

    Pass it as ``group`` to a metric, a handler or a loader that only one rank runs, as under
    ``if rank == 0:``, or to a metric that should cover only this rank's samples, as in a progress bar.
    Its ``rank`` is 0 and its ``size`` is 1, but its ``device`` and ``local_rank`` are this rank's in the job.
    It can be created before the job starts, and can be pickled.

    Example:
        >>> local().all_gather("mine")
        ['mine']
    """
    return _Local()


def running_backend() -> Backend | None:
    return threads.current() or torch_backend.current() or horovod.current() or xla.current()


def resolve(group: GroupLike) -> Group:
    if group is None:
        return world()
    if isinstance(group, Group):
        return group
    if backend := torch_backend.from_group(group) or horovod.from_group(group):
        return _group_of(backend)
    raise TypeError(
        f"group must be a Group, a torch process group, a DeviceMesh or a Horovod process set, got {group!r}"
    )


def channel_of(group: GroupLike) -> Channel:
    return resolve(group)._channel


def is_alone(group: GroupLike) -> bool:
    """Whether it has one rank. Quick enough for every step, but it does not warn as `world` does."""
    if group is None:
        return (backend := running_backend()) is None or backend.size == 1
    return is_local(group) or resolve(group).size == 1


def job_ranks_of(group: GroupLike) -> Sequence[int]:
    return channel_of(group).backend.job_ranks


def lasting(group: GroupLike) -> GroupLike:
    """One object for as long as the group lives, which ``mesh["dp"]`` is not: each call makes a new mesh."""
    return group_of_mesh(group) if is_mesh(group) else group


def is_local(group: GroupLike) -> bool:
    return isinstance(group, _Local)


def _group_of(backend: Backend) -> Group:
    """A backend has one channel for as long as it lives, since the channel counts the exchanges."""
    if "group" not in vars(backend):
        # No launcher starts the ranks of these two.
        if backend.name not in ("threads", "xla"):
            claim_for_this_process()
        vars(backend)["group"] = Group(Channel(backend))
    return vars(backend)["group"]
