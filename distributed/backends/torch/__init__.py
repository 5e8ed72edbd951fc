"""torch.distributed: Gloo and NCCL."""

from .backend import current, from_group
from .launcher import TorchLauncher

__all__ = ["TorchLauncher", "current", "from_group"]
