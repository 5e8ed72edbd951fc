"""Data-parallel training on any backend."""

import hashlib
from functools import partial

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ...common.nested import map_tensors
from ..backends.gradients import Averaging
from ..discovery import GroupLike, channel_of, resolve
from .replicas import copy_from_rank_zero, register_replica


def parallelize(
    model: Module,
    optimizer: Optimizer,
    *,
    reproducible: bool = False,
    find_unused_parameters: bool = False,
    group: GroupLike = None,
) -> tuple[Module, Optimizer]:
    """Returns both on this rank's device, starting from rank 0's weights, with gradients averaged.

    Use the returned model from here on: under torch.distributed it is a DistributedDataParallel.

    Args:
        reproducible: Sum gradients in rank order, so that a run on three or more ranks repeats and
            resumes bit for bit. Every rank then receives every other rank's gradients.
        find_unused_parameters: Some parameters take no part in some steps. DDP must be told.
    """
    channel = channel_of(group)
    backend = channel.backend
    with channel.guard("parallelize"):
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
        if backend.device.type != "cpu":
            _move(model, optimizer, backend.device)
    channel.merge(f"parallelize(reproducible={reproducible})", {}, facts={"the model": _outline(model)})

    if not backend.copies_weights:
        copy_from_rank_zero([*model.parameters(), *model.buffers()], resolve(group))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gather = partial(channel.gather, "gradient averaging")
    model = backend.average_gradients(model, Averaging(trained, gather, reproducible, find_unused_parameters))
    optimizer.register_step_post_hook(lambda *_: backend.end_step())
    register_replica(model, channel)
    return model, optimizer


def _outline(model: Module) -> str:
    shapes = [tuple(parameter.shape) for parameter in model.parameters()]
    digest = hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]
    return f"{sum(p.numel() for p in model.parameters())} weights in {len(shapes)} tensors (shapes {digest})"


def _move(model: Module, optimizer: Optimizer, device: torch.device) -> None:
    """A move to XLA makes new parameters and unties shared ones, so both are put right afterwards."""
    before = dict(model.named_parameters(remove_duplicate=False))
    model.to(device)
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for name, old in before.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, moved.setdefault(old, model.get_parameter(name)))

    for parameters in (group["params"] for group in optimizer.param_groups):
        parameters[:] = [moved.get(parameter, parameter) for parameter in parameters]
    for old in [parameter for parameter in optimizer.state if parameter in moved]:
        # Optimizers keep their step counters on the host.
        state = map_tensors(lambda t: t.to(device) if t.ndim else t, optimizer.state.pop(old))
        optimizer.state[moved[old]] = state
