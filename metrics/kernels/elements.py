"""How kernels read tensors of any dtype. `compiler` gives them the functions that have no body here."""

from typing import Any

import numpy as np
import torch

# NumPy has no bfloat16, and Numba no float16. Their bits travel under the two integer types of that size.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.bool: torch.uint8}
_READ_AS_THEY_ARE = (torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64)


def readable(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous array for `widened` and `elements_at`. It shares the tensor's memory where it can."""
    if not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.dtype not in _READ_AS_THEY_ARE:
        tensor = tensor.view(_CARRIERS[tensor.dtype]) if tensor.dtype in _CARRIERS else tensor.double()
    return tensor.numpy()


def widened(element: Any) -> float:
    """An element of a `readable` array, as the float64 that torch makes of it."""
    raise NotImplementedError


def elements_at(operands: tuple[Any, ...], row: int, column: int) -> tuple[Any, ...]:
    """A `widened` element of each. A vector has one for each row, and a float is the same everywhere."""
    raise NotImplementedError


def bits_of(value: float) -> int:
    """The bits of a float64, as an int64."""
    raise NotImplementedError


def from_bits(bits: int) -> float:
    raise NotImplementedError


# These take numbers in a kernel. Outside they take tensors, and change ``values`` in place.


def absolute(values: Any) -> Any:
    return values.abs_()


def larger(a: Any, b: Any) -> Any:
    """If one is NaN, it may give either."""
    return torch.maximum(a, b)


def zero_unless_finite(values: Any) -> Any:
    return values.nan_to_num_(0.0, 0.0, 0.0)


def zero_where(mask: Any, values: Any) -> Any:
    return values.masked_fill_(mask, 0.0)


def as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)
