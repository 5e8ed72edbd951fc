"""When kernels serve. Numba is imported only for an input that is large enough to repay it."""

import importlib
import warnings
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np
import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_LARGE = 1 << 16
_LAYOUT_AND_WRITABLE = 0x403
_compiler: Any = None


def load_if_large(elements: int) -> None:
    """Loads the kernels if one update, or what a formula is about to sort, has that many elements."""
    global _compiler
    if elements >= _LARGE and _compiler is None:
        _compiler = _import_compiler()


def kernels_serve(*tensors: torch.Tensor) -> bool:
    """Whether they are loaded, and can read these."""
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.requires_grad:
            return False
    return _compiler is not None


def kernel(function: Function) -> Function:
    """Compiles it at the first call with each kind of arguments. Call it only if `kernels_serve`.

    It takes NumPy arrays, numbers and tuples of them. It may call the plain functions of this folder,
    and a term that it encloses. Nothing checks its indices, so it must check those that come from data.
    """
    compiled: dict[Any, Callable[..., Any]] = {}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if (variant := compiled.get(kinds := _kinds_of(arguments))) is None:
            variant = compiled[kinds] = _compiler.compiled(function, arguments)
        return variant(*arguments)

    return call  # pyright: ignore[reportReturnType]


def _kinds_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
    kinds = []
    for value in values:
        if (kind := type(value)) is np.ndarray:
            kinds.append((value.dtype, value.ndim, value.flags.num & _LAYOUT_AND_WRITABLE))
        else:
            kinds.append(_kinds_of(value) if kind is tuple else kind)
    return tuple(kinds)


@cache
def why_no_kernels() -> str | None:
    """Imports Numba to find out."""
    if find_spec("numba") is None:
        return 'Run: pip install "instep[fast]"'
    try:
        return (
            None
            if importlib.import_module(".compiler", __package__).IS_ENABLED
            else "NUMBA_DISABLE_JIT is set."
        )
    except (ImportError, OSError) as error:
        warnings.warn(f"Numba does not load, so large inputs take longer: {error}", stacklevel=1)
        return f"Numba does not load: {error}"


def _import_compiler() -> Any:
    return None if why_no_kernels() else importlib.import_module(".compiler", __package__)
