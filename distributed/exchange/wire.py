"""Values as bytes: JSON for the structure, then each tensor's memory. Never a pickle."""

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...common.nested import is_plain_row
from ..backends.torch.dtensors import is_dtensor

Bytes = bytes | bytearray | memoryview


def join(parts: Sequence[Bytes]) -> bytes:
    """Joins byte strings so that `split` can part them again."""
    return b"".join([struct.pack(f"<I{len(parts)}Q", len(parts), *map(len, parts)), *parts])


def split(data: Bytes) -> list[memoryview]:
    view = memoryview(data)
    (count,) = struct.unpack_from("<I", view)
    start = 4 + 8 * count
    parts = []
    for length in struct.unpack_from(f"<{count}Q", view, 4):
        parts.append(view[start : start + length])
        start += length
    return parts


def encode(value: Any) -> bytes:
    if value is None:
        return b""
    blobs: list[Bytes] = []
    structure = json.dumps(_describe(value, blobs), separators=(",", ":"))
    return join([structure.encode(), *blobs])


def decode(data: Bytes, device: torch.device) -> Any:
    """Tensors that were sent from an accelerator arrive on ``device``, and the others on the CPU."""
    if not data:
        return None
    structure, *blobs = split(data)
    return _rebuild(json.loads(bytes(structure)), blobs, device)


def digest(value: Any) -> str:
    """A short text by which ranks can compare values without sending them."""
    return hashlib.sha256(encode(value)).hexdigest()[:24]


def _describe(value: Any, blobs: list[Bytes]) -> Any:
    """A plain value stands for itself. Anything else becomes a list that starts with its kind."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = value if is_plain_row(value) else (_describe(item, blobs) for item in value)
        return ["list" if isinstance(value, list) else "tuple", *items]
    if isinstance(value, Mapping):
        return ["dict", *(_describe(item, blobs) for item in value.items())]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, bytes):
        blobs.append(value)
        return ["bytes", len(blobs) - 1]
    if isinstance(value, np.ndarray):
        return ["array", _describe(torch.from_numpy(value.copy()), blobs)]
    if is_dtensor(value):
        raise TypeError("Cannot send a DTensor to other ranks. Send its to_local() or its full_tensor().")
    if isinstance(value, torch.Tensor):
        blobs.append(_memory_of(value))
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", len(blobs) - 1, dtype, list(value.shape), value.device.type != "cpu"]
    raise TypeError(
        f"Cannot send a {type(value).__qualname__} to other ranks. "
        "Send numbers, strings, tensors, and lists and dicts of them."
    )


def _memory_of(tensor: torch.Tensor) -> Bytes:
    if tensor.numel() == 0:
        return b""
    host = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of one element may still have any stride, which `view` refuses.
    return host.as_strided((host.numel(),), (1,)).view(torch.uint8).numpy().data


def _rebuild(node: Any, blobs: list[memoryview], device: torch.device) -> Any:
    match node:
        case ["list", *items]:
            return [_rebuild(item, blobs, device) for item in items]
        case ["tuple", *items]:
            return tuple(_rebuild(item, blobs, device) for item in items)
        case ["dict", *items]:
            return dict(_rebuild(item, blobs, device) for item in items)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", index]:
            return bytes(blobs[index])
        case ["array", tensor]:
            return _rebuild(tensor, blobs, device).numpy()
        case ["tensor", index, dtype, shape, was_on_accelerator]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            if tensor.numel():
                tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(blobs[index], np.uint8)
            return tensor.to(device) if was_on_accelerator else tensor
        case _:
            return node
