"""Horovod."""

from .backend import current, from_group
from .launcher import HorovodLauncher

__all__ = ["HorovodLauncher", "current", "from_group"]
