"""How kernels read tensors of any dtype. `compiler` gives them the functions that have no body here."""

from typing import Any

import numpy as np
import torch

# NumPy has no bfloat16, and Numba no float16. Their bits travel under the two integer types of that size.
# Bools travel as int8, since true may be any byte but 0: PIL's masks have 255.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.bool: torch.int8}
_READ_AS_THEY_ARE = (torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64)


def readable(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous array for `elements_at`. It shares the tensor's memory where it can."""
    if not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.dtype not in _READ_AS_THEY_ARE:
        tensor = tensor.view(_CARRIERS[tensor.dtype]) if tensor.dtype in _CARRIERS else _as_floats(tensor)
    return tensor.numpy()


def _as_floats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.itemsize <= 2 else tensor.double()


def elements_at(operands: tuple[Any, ...], row: int, column: int) -> tuple[Any, ...]:
    """An element of each, in float64. A vector has one for each row, and a float is the same everywhere."""
    raise NotImplementedError


def bits_of(value: float) -> int:
    """The bits of a float64, as an int64."""
    raise NotImplementedError


def from_bits(bits: int) -> float:
    raise NotImplementedError


# These take numbers in a kernel. Outside they take tensors, and change ``values`` in place.


def absolute(values: Any) -> Any:
    return values.abs_()


def copy_in_float64(x: Any) -> Any:
    return x.to(torch.float64, copy=True)


def larger(a: Any, b: Any) -> Any:
    """If one is NaN, it may give either."""
    return torch.maximum(a, b)


def zero_unless_finite(values: Any) -> Any:
    return values.nan_to_num_(0.0, 0.0, 0.0)


def zero_where(mask: Any, values: Any) -> Any:
    return values.masked_fill_(mask, 0.0)


def as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)
