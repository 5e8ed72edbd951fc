"""Horovod."""

from .backend import current, from_group
from .launcher import HorovodLauncher
from .runtime import horovod_has_mpi

__all__ = ["HorovodLauncher", "current", "from_group", "horovod_has_mpi"]
