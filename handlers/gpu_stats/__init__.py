"""The readings of each rank's GPU."""

from .handler import GpuStats

__all__ = ["GpuStats"]
