"""Finds each result once in ``state.metrics``, where many are stored both whole and in parts."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine

from ...common.results import Interval, Slices
from ...distributed.backends.torch.dtensors import is_distributed_tensor
from . import internals


def value_of(result: Any) -> Any:
    """Without its interval, if it has one."""
    return result.value if isinstance(result, Interval) else result


def each_once(metrics: Mapping[str, Any], engine: Engine) -> dict[str, Any]:
    """``name``, ``name/low`` and ``name/high`` become one Interval. The entries of a dict stay in it."""
    repeats = {part for name, each in metrics.items() if _is_analysis(each) for part in _parts(name, each)}
    results = _with_intervals({name: each for name, each in metrics.items() if name not in repeats}, engine)
    # ignite also stores a dict's entries under their bare keys.
    dicts = [each for each in results.values() if isinstance(each, Mapping) and not isinstance(each, Slices)]
    return {
        name: each
        for name, each in results.items()
        if not any(name in whole and value_of(whole[name]) is value_of(each) for whole in dicts)
    }


def entries_of(result: Any, most: int) -> list[Any] | None:
    """Those of a vector, each with its interval if it has one. None for a longer one, or anything else."""
    if isinstance(result, Interval):
        value, low, high = (entries_of(each, most) for each in (result.value, result.low, result.high))
        return list(map(Interval, value, low, high)) if value and low and high else None
    if isinstance(result, torch.Tensor | np.ndarray) and result.ndim == 1 and len(result) <= most:
        result = result.tolist()
    if isinstance(result, list) and 0 < len(result) <= most:
        return result if all(isinstance(value_of(each), Real) for each in result) else None
    return None


def _is_analysis(result: Any) -> bool:
    if isinstance(result, Interval | Slices):
        return True
    if isinstance(result, list | tuple):
        # A list may be long, and this runs at each step. If one entry has an interval, all have.
        return any(map(_is_analysis, result[:1]))
    return isinstance(result, Mapping) and any(map(_is_analysis, result.values()))


def _parts(name: str, result: Any) -> Iterator[str]:
    """The further names under which an attached analysis writes this result."""
    if isinstance(result, Mapping) or (isinstance(result, list | tuple) and _is_analysis(result)):
        for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield f"{name}/{key}"
            yield from _parts(f"{name}/{key}", part)
    else:
        yield from _bounds(name)


def _with_intervals(results: dict[str, Any], engine: Engine) -> dict[str, Any]:
    for name in list(results):
        bounds = _bounds(name)
        if all(_is_numeric(results.get(each)) for each in (*bounds, name)) and not _is_attached(
            bounds, engine
        ):
            results[name] = Interval(results[name], *map(results.pop, bounds))
    return results


def _is_attached(names: tuple[str, str], engine: Engine) -> bool:
    """A metric of its own may be named "acc/low". Its name is an argument of its handler."""
    return any(isinstance(each, str) and each in names for each in internals.calls_of(engine))


def _is_numeric(result: Any) -> bool:
    return isinstance(result, Real | torch.Tensor) and not is_distributed_tensor(result)


def _bounds(name: str) -> tuple[str, str]:
    return f"{name}/low", f"{name}/high"
