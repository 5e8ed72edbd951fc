"""Copies between the host and an accelerator, with as few waits as there can be."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

# To be read with others, a tensor is copied once more on its device.
_MOST_BYTES_PACKED = 1 << 24
_READ_BY_NUMPY = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
}


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host it does not wait, and the caller may change the tensor at once."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    # The device reads pinned memory only when it gets to the copy. Any other is staged during the call.
    return (tensor.clone() if tensor.is_pinned() else tensor).to(device, non_blocking=True)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, for NumPy to read. After ``numpy()`` a caller's own tensor could never be resized."""
    if tensor.is_cpu and tensor.dtype in _READ_BY_NUMPY and tensor.layout == torch.strided and tensor.numel():
        return torch.from_dlpack(to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor))
    return tensor


def start_reading(tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Event]:
    """Copies in pinned memory, which hold the values once the event has happened."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    return copies, torch.accelerator.current_stream(device).record_event()


def read_together(states: Any) -> Any:
    """The same lists, dicts and dataclasses, with their small tensors on the host after one read."""
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu and tensor.layout == torch.strided and 0 < tensor.nbytes <= _MOST_BYTES_PACKED:
            by_device.setdefault(tensor.device, {})[id(tensor)] = tensor
        return tensor

    _map_tensors(note, states)
    on_host = {}
    for found in by_device.values():
        # With the widest first, each starts at a multiple of its element's size.
        tensors = sorted(found.values(), key=torch.Tensor.element_size, reverse=True)
        packed = torch.cat([_bytes_of(tensor) for tensor in tensors]).cpu()
        for tensor, part in zip(tensors, packed.split([tensor.nbytes for tensor in tensors]), strict=True):
            on_host[id(tensor)] = part.view(tensor.dtype).view(tensor.shape)
    return _map_tensors(lambda tensor: on_host.get(id(tensor), tensor), states)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # A contiguous tensor of one element may still have any stride, which `view` refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if type(value) is torch.Tensor:
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        value = copy.copy(value)
        vars(value).update(_map_tensors(function, vars(value)))
    return value
