"""From DTensors to plain tensors. None can exist before its module is imported, so this never imports it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MODULE = "torch.distributed.tensor"


def is_dtensor(value: object) -> bool:
    is_subclass = type(value) is not Tensor and isinstance(value, Tensor)
    return is_subclass and isinstance(value, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def is_distributed_tensor(value: object) -> bool:
    """Whether it is a DTensor, or the older ShardedTensor."""
    old = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return is_dtensor(value) or isinstance(value, getattr(old, "ShardedTensor", ()))


def is_shard(value: Any) -> bool:
    """Whether this process holds only a part of that tensor."""
    return local_part(value).shape != value.shape if is_dtensor(value) else is_distributed_tensor(value)


def awaited(tensor: Tensor) -> Tensor:
    """Tensor parallelism returns a wrapper around the result of a collective that is still under way."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    pending: Any = tensor
    return pending.wait() if isinstance(tensor, getattr(collectives, "AsyncCollectiveTensor", ())) else tensor


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of any tensor. It does not communicate."""
    if type(tensor) is Tensor:
        return tensor
    with torch.no_grad():
        return awaited(tensor.to_local() if is_dtensor(tensor) else tensor)


def is_replicated(dtensor: Any, axis: int | None = None) -> bool:
    """Along that dimension of its mesh, or along all."""
    axes = range(dtensor.device_mesh.ndim) if axis is None else [axis]
    return all(dtensor.placements[i].is_replicate() or dtensor.device_mesh.size(i) == 1 for i in axes)


def is_sharded_by_rows(dtensor: Any, axis: int) -> bool:
    # A subclass of Shard has the rows in another order.
    placement = dtensor.placements[axis]
    return type(placement) is sys.modules[_MODULE].Shard and placement.dim == 0


def reduced(dtensor: Any) -> Any:
    """With any pending sum carried out. Every rank of its mesh calls it."""
    whole = sys.modules[_MODULE].Replicate()
    placements = tuple(whole if each.is_partial() else each for each in dtensor.placements)
    return dtensor if placements == dtensor.placements else dtensor.redistribute(placements=placements)


def gathered(dtensor: Any, by_rows: Sequence[int] = ()) -> Tensor:
    """Its values, in full but for the dimensions of the mesh in ``by_rows``, along which rows are shared out.

    All ranks of the mesh must call it, unless the tensor is placed like that already.
    """
    module, mesh = sys.modules[_MODULE], dtensor.device_mesh
    wanted = [module.Shard(0) if axis in by_rows else module.Replicate() for axis in range(mesh.ndim)]
    with torch.no_grad():
        return local_part(dtensor.redistribute(mesh, wanted))


def summaries_of_shards(dtensor: Any, summarize: Callable[[Tensor], Tensor]) -> Tensor:
    """Joins the vector that the function makes of each shard. All ranks of the mesh must call it."""
    module, mesh = sys.modules[_MODULE], dtensor.device_mesh
    with torch.no_grad():
        dtensor = reduced(dtensor)
        stacked = [each if each.is_replicate() else module.Shard(0) for each in dtensor.placements]
        return gathered(module.DTensor.from_local(summarize(local_part(dtensor)), mesh, stacked))


def without_communication(dtensor: Any) -> Tensor | None:
    """Its value, if this rank knows it. Of an average over ranks, its own term, as for a plain loss."""
    if dtensor.device_mesh.get_coordinate() is None:
        return None
    is_known = (
        is_replicated(dtensor, axis) or (each.is_partial() and each.reduce_op == "avg")
        for axis, each in enumerate(dtensor.placements)
    )
    return local_part(dtensor) if all(is_known) else None
