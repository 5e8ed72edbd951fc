"""The one file that imports Numba."""

import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from . import elements

IS_ENABLED = not vars(numba.config)["DISABLE_JIT"]

# fastmath would change the bits. NumPy's error model divides by zero as torch does.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
_PROCESSOR = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
_callable_in_kernels = {each for each in vars(elements).values() if isinstance(each, FunctionType)}
_compiling = threading.Lock()
# A child of a fork in mid-compilation would wait for a thread that it lacks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def compiled(function: FunctionType, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """The function for arguments like these, from the cache on disk if it is there."""
    signature = tuple(map(numba.typeof, arguments))
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    variant = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    # Numba numbers the variants of one name in its cache, with no lock. Two ranks that compile different
    # ones at once can take one number, and a later process then runs the wrong code. So each has a name.
    # It also tells of a change in a function that is called, which Numba would not notice.
    sources = [*_SOURCES, *(Path(each.__code__.co_filename).read_bytes() for each in enclosed)]
    particulars = [each.__name__ for each in enclosed], signature, _PROCESSOR, numba.__version__
    digest = hashlib.sha256(b"".join([repr(particulars).encode(), *sources])).hexdigest()
    variant.__qualname__ = f"{function.__name__}_{digest[:16]}"
    with _compiling:
        _allow_calls_from(function)
        try:
            return numba.njit(signature, cache=True, **_OPTIONS)(variant)
        except (RuntimeError, OSError):
            # No folder takes the cache.
            return numba.njit(signature, **_OPTIONS)(variant)


def _allow_calls_from(function: FunctionType) -> None:
    named = map(function.__globals__.get, function.__code__.co_names)
    for each in (*named, *(cell.cell_contents for cell in function.__closure__ or ())):
        if isinstance(each, FunctionType) and each not in _callable_in_kernels:
            _callable_in_kernels.add(each)
            register_jitable(forceinline=True, **_OPTIONS)(each)  # pyright: ignore[reportCallIssue]
            _allow_calls_from(each)


def _bit_cast(source: Any, target: Any) -> Any:
    def typed(typing_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(values[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typed)


_bits_of, _from_bits = _bit_cast(types.float64, types.int64), _bit_cast(types.int64, types.float64)
_float32_from_bits = _bit_cast(types.uint32, types.float32)


def _from_bfloat16(element: Any) -> Any:
    return np.float64(_float32_from_bits(np.uint32(element << 16)))


def _from_float16(element: Any) -> Any:
    size = np.int64(element & 0x7FFF)
    exponent = 2047 - 31 if size >= 31 << 10 else 1023 - 15
    value = size * 2.0**-24 if size < 1 << 10 else _from_bits((size << 42) + (exponent << 52))
    return -value if element < 0 else value


def _from_bool(element: Any) -> Any:
    return 1.0 if element else 0.0


def _from_number(element: Any) -> Any:
    return np.float64(element)


def _widening(element: Any) -> Any:
    return {types.uint16: _from_bfloat16, types.int16: _from_float16, types.int8: _from_bool}.get(
        element, _from_number
    )


@intrinsic
def _elements_at(typing_context: Any, operands: Any, row: Any, column: Any) -> Any:
    """Plain indexing allows for negative indices and counts references, which keeps loops scalar."""
    result = types.UniTuple(types.float64, len(operands))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        found = []
        for index, kind in enumerate(operands):
            value = builder.extract_value(values[0], index)
            if isinstance(kind, types.Array):
                array, place = context.make_array(kind)(context, builder, value), values[1]
                if kind.ndim == 2:
                    place = builder.add(builder.mul(place, builder.extract_value(array.shape, 1)), values[2])
                value, kind = builder.load(builder.gep(array.data, [place], inbounds=True)), kind.dtype
            found.append(context.compile_internal(builder, _widening(kind), types.float64(kind), [value]))
        return context.make_tuple(builder, result, found)

    return result(operands, types.intp, types.intp), generate


def _define(function: Callable[..., Any]) -> Any:
    """Takes a function that gives its body for the types of the arguments."""
    options: Any = {"forceinline": True, **_OPTIONS}
    return overload(function, jit_options=options, strict=False)


_read: Any = _elements_at
_define(elements.elements_at)(lambda *_: lambda operands, row, column: _read(operands, row, column))
_define(elements.bits_of)(lambda _: lambda value: _bits_of(value))
_define(elements.from_bits)(lambda _: lambda bits: _from_bits(bits))
_define(elements.absolute)(lambda _: lambda values: abs(values))
_define(elements.copy_in_float64)(lambda _: lambda x: x)
_define(elements.larger)(lambda *_: lambda a, b: a if a > b else b)
_define(elements.zero_unless_finite)(lambda _: lambda values: values if abs(values) < np.inf else 0.0)
_define(elements.zero_where)(lambda *_: lambda mask, values: 0.0 if mask else values)
_define(elements.as_tuple)(
    lambda kind: (lambda values: values) if isinstance(kind, types.BaseTuple) else lambda values: (values,)
)
