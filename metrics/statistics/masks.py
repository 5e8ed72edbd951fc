"""Makes masks and counts them. On the CPU NumPy does both, in a fraction of the time that torch takes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_MOST_IN_A_BYTE = 255
_SHORT_ROW = 24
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


def any_in_rows(mask: torch.Tensor) -> torch.Tensor:
    """``mask.any(1)``"""
    return torch.from_numpy(columns_first(mask.numpy()).any(1)) if is_on_host(mask) else mask.any(1)


def columns_first(array: np.ndarray) -> np.ndarray:
    """NumPy makes a call for each row. So where those are short, this copy has its columns contiguous."""
    is_narrow = array.shape[1] < _SHORT_ROW and array.strides[1] == array.itemsize
    return np.asfortranarray(array) if is_narrow else array


def count_true(mask: np.ndarray) -> np.ndarray | int:
    """``mask.sum(0)``"""
    if mask.ndim < 2:
        return int(np.count_nonzero(mask))
    if mask.size == len(mask):
        return np.full(mask.shape[1:], np.count_nonzero(mask), np.int64)
    if mask.size < 8 * _LONG_ROW:
        return mask.sum(0, np.int64)
    # A mask that is a view of other bytes, as one from PIL is, may hold 255 for true.
    plain = mask if mask.view(np.uint8).max() <= 1 else mask.view(np.uint8) != 0
    return count_by_column(plain.reshape(1, len(mask), -1)).reshape(mask.shape[1:])


def count_by_column(masks: np.ndarray) -> np.ndarray:
    """``masks.sum(1)`` of several matrices. They are added as bytes, until a byte could overflow."""
    count, rows, width = masks.shape
    # Each row costs NumPy a call, so short ones are laid side by side.
    abreast = min(max(_LONG_ROW // width, 1), math.isqrt(rows))
    whole = rows - rows % abreast
    long_rows = masks.view(np.uint8)[:, :whole].reshape(count, -1, abreast * width)
    counts = masks[:, whole:].sum(1, np.int64)
    for start in range(0, long_rows.shape[1], _MOST_IN_A_BYTE):
        as_bytes = (
            long_rows[:, start : start + _MOST_IN_A_BYTE].sum(1, np.uint8).reshape(count, abreast, width)
        )
        counts += as_bytes.sum(1, np.int64) if abreast > 1 else as_bytes[:, 0]
    return counts
