"""Makes masks and counts them. On the CPU NumPy does both, in a fraction of the time that torch takes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_MOST_IN_A_BYTE = 255
_LONG_ROW = 512


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether NumPy can read it, and a look at its values waits for nothing."""
    return type(tensor) is torch.Tensor and tensor.is_cpu


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, and is slow in float16. Other dtypes share the tensor's memory."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if is_half else tensor).numpy(force=True)


def mask_of(condition: Callable[..., Any], *tensors: torch.Tensor) -> torch.Tensor:
    """``condition`` gets arrays or tensors, so it may use only comparisons and logical operators."""
    if is_on_host(tensors[0]):
        return torch.from_numpy(condition(*map(as_array, tensors)))
    return condition(*tensors)


def count_by_column(mask: np.ndarray) -> np.ndarray:
    """``mask.sum(0)``. Bytes add up quickly, so they are widened only before they could overflow."""
    width = math.prod(mask.shape[1:])
    if width == 1:
        return np.full(mask.shape[1:], np.count_nonzero(mask), np.int64)
    if mask.size < 8 * _LONG_ROW:
        return mask.sum(0, np.int64)
    # Each row costs NumPy a call, so short ones are laid side by side.
    abreast = max(_LONG_ROW // width, 1)
    rows, whole = mask.reshape(len(mask), width), len(mask) - len(mask) % abreast
    long_rows, counts = rows[:whole].reshape(-1, abreast * width), np.zeros((abreast, width), np.int64)
    for start in range(0, len(long_rows), _MOST_IN_A_BYTE):
        counts += _as_bytes(long_rows[start : start + _MOST_IN_A_BYTE]).sum(0, np.uint8).reshape(abreast, -1)
    counts[: len(mask) - whole] += rows[whole:]
    return (counts.sum(0) if abreast > 1 else counts).reshape(mask.shape[1:])


def _as_bytes(mask: np.ndarray) -> np.ndarray:
    """A mask that is a view of other bytes, as one from PIL is, may hold 255 for true."""
    view = mask.view(np.uint8)
    return view if view.max() <= 1 else (view != 0).view(np.uint8)
