"""What differs from rank to rank: the random generators, and buffers such as BatchNorm's statistics."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ....common.generators import generator_states, set_generator_states
from ....distributed.backends.base import Backend
from ....distributed.backends.devices import generator_state, set_generator_state
from ....distributed.backends.torch.dtensors import is_dtensor
from ....distributed.exchange import wire
from ....distributed.exchange.channel import Channel
from ...engine.stopping import logger
from ..payload import has_nan, objects_in
from ..wrappers import bare_name
from .parameters import all_parameters, of_kind

_DROPOUTS = nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d | nn.AlphaDropout


def gather_rank_states(objects: Mapping[str, Any], channel: Channel, writer: int, tag: str) -> list[Any]:
    """Each rank's state. A buffer is in it only if it differs from the writer's, which is in the payload."""
    generators = _generators(objects, channel.backend)
    is_writer = channel.rank == writer
    # DDP gives rank 0's buffers to all before each step, so those of the others do not matter.
    own = _buffers(objects, with_broadcast=is_writer or channel.rank == 0) if channel.size > 1 else {}
    own = {name: _packed(buffer.cpu()) for name, buffer in own.items()}
    in_payload = channel.gather(tag, _digests(own) if is_writer else None)[writer]
    differing = {name: own[name] for name, digest in _digests(own).items() if digest != in_payload.get(name)}
    unsynced = [name for name, ddp in _ddps(objects).items() if not ddp.require_forward_param_sync]
    return channel.gather(tag, {"generators": generators, "buffers": differing, "unsynced": unsynced})


def restore_rank_state(objects: Mapping[str, Any], states: list[Any], backend: Backend) -> None:
    """A rank that the saved job did not have keeps its own generators."""
    _warn_of_lost_state(objects, states, backend)
    if backend.rank >= len(states):
        return
    state = states[backend.rank]
    if len(states) == backend.size:
        for name, buffer in _buffers(objects, with_broadcast=True).items():
            if (
                name in state["buffers"]
                and (saved := _unpacked(state["buffers"][name])).shape == buffer.shape
            ):
                # A detached sparse tensor does not share its memory.
                with torch.no_grad():
                    buffer.copy_(saved)
        for name, ddp in _ddps(objects).items():
            if name in state.get("unsynced", ()):
                ddp.require_forward_param_sync = False
    _set_generators(state["generators"], objects, backend)


def find_nan_in_buffers(states: list[Any]) -> str | None:
    for rank, state in enumerate(states):
        for name, buffer in state["buffers"].items():
            if has_nan(_unpacked(buffer)):
                return f"{name} on rank {rank}"
    return None


def _packed(tensor: torch.Tensor) -> torch.Tensor | bytes:
    """A sparse tensor travels as bytes, since an exchange would make it dense."""
    if tensor.layout == torch.strided:
        return tensor
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def _unpacked(value: Any) -> Any:
    return torch.load(io.BytesIO(value), weights_only=True) if isinstance(value, bytes) else value


def _warn_of_lost_state(objects: Mapping[str, Any], states: list[Any], backend: Backend) -> None:
    # Statistics that drift apart are usual in a sound job, and any rank's serve.
    lost = sorted({name for state in states for name in state["buffers"]})
    if lost and len(states) != backend.size and backend.rank == 0:
        message = (
            "At another world size, all ranks get the writer's copy of %d buffers that differed, such as %s"
        )
        logger.warning(message, len(lost), lost[0])
    if backend.shares_process and backend.size > 1 and backend.device.type == "cpu":
        parts = (part for model in of_kind(objects, Module).values() for part in model.modules())
        if any(isinstance(part, _DROPOUTS) and part.p > 0 for part in parts):
            warnings.warn(
                "These ranks are threads that share one random generator, so dropout does not go on as in an "
                'undisturbed run. Start them as processes, such as with backend="gloo".',
                stacklevel=1,
            )


def _ddps(objects: Mapping[str, Any]) -> dict[str, DistributedDataParallel]:
    return of_kind(objects, DistributedDataParallel)


def _buffers(objects: Mapping[str, Any], with_broadcast: bool) -> dict[str, torch.Tensor]:
    return {
        ".".join([*map(str, place), bare_name(model, name)]): buffer
        for place, model in objects_in(objects)
        if isinstance(model, Module) and (with_broadcast or not _broadcasts_buffers(model))
        for name, buffer in model.named_buffers()
        if not is_dtensor(buffer)
    }


def _broadcasts_buffers(model: Module) -> bool:
    """After a step under ``no_sync``, the next one does not."""
    is_ddp = isinstance(model, DistributedDataParallel)
    return is_ddp and bool(model.broadcast_buffers and model.require_forward_param_sync)


def _digests(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {name: wire.digest(tensor) for name, tensor in tensors.items()}


def _model_devices(objects: Mapping[str, Any]) -> list[torch.device]:
    """On Gloo, and in one process, the script places its models, so these need not be the rank's device."""
    tensors = *all_parameters(objects).values(), *_buffers(objects, with_broadcast=True).values()
    return list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu))


def _generators(objects: Mapping[str, Any], backend: Backend) -> dict[str, Any]:
    states = {"device_type": backend.device.type, "device": backend.device_rng_state()}
    # In the models' order and not by number, since a resumed rank may be given another GPU.
    if devices := _model_devices(objects):
        states["model_devices"] = [(device.type, generator_state(device)) for device in devices]
    # Threads draw from the host's generators in no fixed order, so their states would mean nothing.
    if not backend.shares_process:
        states |= generator_states()
    return states


def _set_generators(states: Mapping[str, Any], objects: Mapping[str, Any], backend: Backend) -> None:
    if states["device_type"] == backend.device.type:
        backend.set_device_rng_state(states["device"])
    for device, (kind, state) in zip(_model_devices(objects), states.get("model_devices", ()), strict=False):
        if device.type == kind:
            set_generator_state(device, state)
    if "torch" in states and not backend.shares_process:
        set_generator_states(states)
