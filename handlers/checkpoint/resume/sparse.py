"""Sparse tensors for the wire, which would make them dense."""

import io
from typing import Any

import torch


def packed(tensor: torch.Tensor) -> torch.Tensor | bytes:
    if tensor.layout == torch.strided:
        return tensor
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def unpacked(value: Any) -> Any:
    return torch.load(io.BytesIO(value), weights_only=True) if isinstance(value, bytes) else value
