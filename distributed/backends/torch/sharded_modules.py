"""Modules that `fully_shard` or tensor parallelism has spread over ranks."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Embedding, Linear, Module

from .dtensors import is_dtensor
from .meshes import Axis, axes_of, has_this_rank

_has_gathered: "weakref.WeakSet[Module]" = weakref.WeakSet()


def is_sharded(model: Module) -> bool:
    """A part from `fully_shard` has plain parameters for as long as they are gathered."""
    return bool(fully_sharded_parts(model)) or any(map(is_dtensor, Module.parameters(model)))


def needs_all_its_ranks(model: Module) -> bool:
    """For each forward pass. The older FullyShardedDataParallel does too, and has no DTensors."""
    old = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return is_sharded(model) or any(isinstance(part, old) for part in model.modules())


def fully_sharded_parts(model: Module) -> list[Any]:
    """Each comes after those inside it."""
    return [part for part in model.modules() if _is_fully_sharded(part)][::-1]


def meshes_of(model: Module) -> list[Any]:
    parameters: list[Any] = list(filter(is_dtensor, model.parameters()))
    return list(filter(has_this_rank, dict.fromkeys(each.device_mesh for each in parameters)))


def tensor_parallel_axes(model: Module) -> list[Axis]:
    """Those along which ranks share out a layer's arithmetic, and so work on the same samples."""
    places = dict.fromkeys(split for part in model.modules() for split in _splits_of(part))
    return [axes_of(mesh)[axis] for mesh, axis in places if has_this_rank(mesh) and mesh.size(axis) > 1]


def prepare_resharding(part: Any) -> Callable[[], None]:
    """Returns what frees the parameters that this part gathers from now on. That does not communicate."""
    before = list(part.parameters())

    def reshard() -> None:
        if list(map(id, part.parameters())) != list(map(id, before)):
            part.reshard()

    return reshard


def allocate_outside_inference_mode(part: Any) -> None:
    """A part keeps the tensors of its first all-gather, and cannot train if inference mode made them.

    All its ranks must call it.
    """
    if part not in _has_gathered and not any(each.is_meta for each in part.parameters()):
        _has_gathered.add(part)
        reshard = prepare_resharding(part)
        with torch.inference_mode(False):
            part.unshard()
            reshard()


def holds_back_gradients(module: Any) -> bool:
    """Whether ``fully_shard`` keeps gradients of this module that are not yet in any ``grad``."""
    if not _is_fully_sharded(module):
        return False
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(
        group._partial_reduce_output is not None
        or each.unsharded_accumulated_grad is not None
        or (hasattr(each, "_unsharded_param") and each.unsharded_param.grad is not None)
        for group in groups
        for each in group.fsdp_params
    )


def _is_fully_sharded(module: Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _splits_of(layer: Module) -> list[tuple[Any, int]]:
    """The mesh and its dimension, for each split. Other layers may be experts, each with its own samples."""
    weight: Any = dict(layer.named_parameters(recurse=False)).get("weight")
    if not (isinstance(layer, Linear | Embedding) and is_dtensor(weight)):
        return []
    split = [axis for axis, each in enumerate(weight.placements) if not each.is_replicate()]
    # fully_shard puts its own dimensions first, and shards along one of them.
    is_in_fsdp = getattr(layer, "_is_fsdp_managed_module", False)
    return [(weight.device_mesh, axis) for axis in split[is_in_fsdp:]]
