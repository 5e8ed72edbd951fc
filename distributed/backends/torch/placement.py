"""Where a rank of a process group runs: its place on its machine, and its device."""

import os
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from ..devices import default_device, device_count, picked_index
from ..launcher_variables import MPICH, OPEN_MPI, SRUN


class Placement:
    """Building one asks nothing of an accelerator, which a forked worker may not do."""

    def __init__(self, group: Any) -> None:
        self._world_rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self.backend_name, self._kind = _backend_and_device_kind(str(dist.get_backend_config(group)))

    @cached_property
    def local_rank(self) -> int:
        if "LOCAL_RANK" in os.environ:
            return int(os.environ["LOCAL_RANK"])
        # Ranks that a script starts itself all inherit the variables of the script's own task.
        for launcher in (OPEN_MPI, MPICH, SRUN):
            place = os.environ.get(launcher.rank), os.environ.get(launcher.size)
            if place == (str(self._world_rank), str(self._world_size)) and launcher.local_rank in os.environ:
                return int(os.environ[launcher.local_rank])
        count = device_count("cuda" if self._kind == "cpu" else self._kind)
        return self._world_rank % count if count else self._world_rank

    @property
    def device(self) -> torch.device:
        if not device_count(self._kind):
            return torch.device("cpu")
        # A script that has not picked its GPU is on GPU 0 on every rank.
        return default_device(picked_index(self._kind) or self.local_rank, self._kind)


def _backend_and_device_kind(config: str) -> tuple[str, str]:
    """From a text such as "cpu:gloo,cuda:nccl". A backend that serves the CPU too moves no model."""
    names = {kind: name for kind, _, name in (pair.partition(":") for pair in config.split(","))}
    on_cpu = names.get("cpu", "gloo")
    return next(((name, kind) for kind, name in names.items() if name != on_cpu), (on_cpu, "cpu"))
