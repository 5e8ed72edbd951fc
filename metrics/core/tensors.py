"""Turns what users pass into plain tensors."""

import math
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...distributed.backends.torch.dtensors import awaited, is_dtensor
from ..transfers import to_device
from .own_samples import PASS_PLAIN

PICK_IT_OUT = "Pick it out before update, or by output_transform if the metric is attached to an engine."


def unpack_pair(output: Any, takes_extras: bool = False, takes_single: bool = False) -> tuple[Tensor, Tensor]:
    """With ``takes_single``, a ``y`` without dimensions is a batch of one."""
    y_pred, y = output if type(output) is tuple and len(output) == 2 else split_pair(output, takes_extras)
    if type(y_pred) is Tensor and type(y) is Tensor and y_pred.ndim and y.ndim:
        return y_pred, y
    # squeeze() also takes the batch dimension from a last batch of one.
    if takes_single and isinstance(y, Tensor) and y.ndim == 0:
        y = y[None]
    if isinstance(y_pred, Tensor) and y_pred.ndim == 0 and isinstance(y, Tensor) and y.shape[:1] == (1,):
        y_pred = y_pred[None]
    y_pred, y = as_batch(y_pred, "y_pred"), as_batch(y, "y")
    return y_pred, y if y.device.type != "cpu" else to_device(y, y_pred.device)


def split_pair(output: Any, takes_extras: bool = False) -> Sequence[Any]:
    if isinstance(output, tuple | list) and len(output) == 2:
        return output
    if isinstance(output, Mapping) and "y_pred" in output and "y" in output:
        return output["y_pred"], output["y"]
    if takes_extras and isinstance(output, tuple | list) and len(output) > 2:
        return output[:2]
    raise ValueError(f"Expected the pair (y_pred, y), got {describe(output)}. {PICK_IT_OUT}")


def as_batch(value: Any, name: str) -> Tensor:
    """A tensor with a row for each sample, from a tensor, an array or a list of per-sample values."""
    tensor = as_tensor(value, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have a batch dimension, got the single value {value!r}")
    return tensor


def as_tensor(value: Any, name: str) -> Tensor:
    if type(value) is Tensor:
        return value
    if is_dtensor(value):
        raise TypeError(f"{name} is a DTensor, which a metric takes only as its input itself. {PASS_PLAIN}")
    if isinstance(value, Tensor):
        # A subclass such as MONAI's MetaTensor would carry its metadata through every operation.
        return awaited(value).detach().as_subclass(Tensor)
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        samples = [as_tensor(item, name) for item in value]
        if len(shapes := {tuple(sample.shape) for sample in samples}) > 1:
            raise ValueError(f"The samples in {name} must have one shape, got {sorted(shapes)}")
        return torch.stack(samples)
    if isinstance(value, list | tuple | np.ndarray | np.generic | Number):
        # NumPy reads Python's floats as float64, where torch would round them to float32.
        array = np.array(value)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array)
    raise TypeError(f"{name} must be a tensor, or a list of numbers or tensors, got {describe(value)}")


def may_hold_nan(values: Tensor) -> bool:
    """It looks only where that needs no wait for a device."""
    if values.is_cpu and values.dtype in (torch.float32, torch.float64) and values.numel():
        return math.isnan(np.maximum.reduce(values.numpy(force=True), None))
    return values.is_floating_point()


def rows_with_nan(values: Tensor) -> Tensor:
    if not may_hold_nan(values):
        return values.new_zeros(len(values), dtype=torch.bool)
    values = values.float() if values.element_size() == 1 else values
    # The maximum of anything with NaN in it is NaN, and is found faster than by isnan.
    return (values.flatten(1).amax(1) if values.ndim > 1 else values).isnan()


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value)[:80]
