"""What differs from rank to rank: the random generators, and buffers such as BatchNorm's statistics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ....common.generators import generator_states, set_generator_states
from ....distributed.backends.base import Backend
from ....distributed.exchange import wire
from ....distributed.exchange.channel import Channel
from ..payload import objects_in
from ..wrappers import bare_name
from .sparse import packed, unpacked


def gather_rank_states(objects: Mapping[str, Any], channel: Channel, writer: int, tag: str) -> list[Any]:
    """Each rank's state. A buffer is in it only if it differs from the writer's, which is in the payload."""
    generators = _generators(channel.backend)
    is_writer = channel.rank == writer
    # DDP gives rank 0's buffers to all before each step, so those of the others do not matter.
    own = _buffers(objects, with_broadcast=is_writer or channel.rank == 0) if channel.size > 1 else {}
    own = {name: packed(buffer.cpu()) for name, buffer in own.items()}
    in_payload = channel.gather(tag, _digests(own) if is_writer else None)[writer]
    differing = {name: own[name] for name, digest in _digests(own).items() if digest != in_payload.get(name)}
    return channel.gather(tag, {"generators": generators, "buffers": differing})


def restore_rank_state(objects: Mapping[str, Any], states: list[Any], backend: Backend) -> None:
    """A rank that the saved job did not have keeps its own generators."""
    if backend.rank >= len(states):
        return
    state = states[backend.rank]
    if len(states) == backend.size:
        for name, buffer in _buffers(objects, with_broadcast=True).items():
            if name in state["buffers"] and (saved := unpacked(state["buffers"][name])).shape == buffer.shape:
                # A detached sparse tensor does not share its memory.
                with torch.no_grad():
                    buffer.copy_(saved)
    _set_generators(state["generators"], backend)


def _buffers(objects: Mapping[str, Any], with_broadcast: bool) -> dict[str, torch.Tensor]:
    return {
        ".".join([*map(str, place), bare_name(model, name)]): buffer
        for place, model in objects_in(objects)
        if isinstance(model, Module) and (with_broadcast or not _broadcasts_buffers(model))
        for name, buffer in model.named_buffers()
    }


def _broadcasts_buffers(model: Module) -> bool:
    return isinstance(model, DistributedDataParallel) and bool(model.broadcast_buffers)


def _digests(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {name: wire.digest(tensor) for name, tensor in tensors.items()}


def _generators(backend: Backend) -> dict[str, Any]:
    states = {"device_type": backend.device.type, "device": backend.device_rng_state()}
    # Threads draw from the host's generators in no fixed order, so their states would mean nothing.
    if not backend.shares_process:
        states |= generator_states()
    return states


def _set_generators(states: Mapping[str, Any], backend: Backend) -> None:
    if states["device_type"] == backend.device.type:
        backend.set_device_rng_state(states["device"])
    if "torch" in states and not backend.shares_process:
        set_generator_states(states)
