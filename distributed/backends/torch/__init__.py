"""torch.distributed: Gloo and NCCL."""

from .backend import current, from_group
from .launcher import TorchLauncher
from .sharding import is_distributed_tensor, is_shard

__all__ = ["TorchLauncher", "current", "from_group", "is_distributed_tensor", "is_shard"]
