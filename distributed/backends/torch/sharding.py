"""Tells the tensors of sharded models from ordinary ones."""

import sys
from typing import Any


def is_distributed_tensor(value: object) -> bool:
    """Whether it is a DTensor or a ShardedTensor. None can exist before its module is imported."""
    kinds = {
        "torch.distributed.tensor": "DTensor",
        "torch.distributed._shard.sharded_tensor": "ShardedTensor",
    }
    return isinstance(value, tuple(getattr(sys.modules.get(path), name, ()) for path, name in kinds.items()))


def is_shard(value: Any) -> bool:
    """Whether this process holds only a part of that tensor."""
    if not is_distributed_tensor(value):
        return False
    return not hasattr(value, "to_local") or value.to_local().shape != value.shape
