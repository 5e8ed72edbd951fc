"""XLA through torch-xla: TPUs, and replicas on the CPU."""

from .discovery import current
from .launcher import XlaLauncher

__all__ = ["XlaLauncher", "current"]
