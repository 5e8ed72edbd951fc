"""Writes a result to an engine's metrics, with its slices and intervals spelled out as plain numbers too."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...common.nested import walk
from ...common.results import Interval, Slices


def write_result(metrics: dict[str, Any], name: str, result: Any, mode: str) -> None:
    """``mode`` is the metric's ``metrics_result_mode``. The keys of slices are data, and never flattened."""
    if mode == "named" or isinstance(result, Slices) or not isinstance(result, Mapping):
        metrics[name] = _spelled_out(metrics, name, _plain(result))
        return
    if mode == "both":
        if name in result:
            raise ValueError(f"The name {name!r} is also a key of the result: {list(result)}")
        metrics[name] = result
    for key, member in result.items():
        metrics[key] = _spelled_out(metrics, key, member)


def _spelled_out(metrics: dict[str, Any], name: str, result: Any) -> Any:
    """Writes the entries below that name, and returns its own."""
    if not _is_analysed(result):
        return result
    # A slice of the last epoch may be missing from this one.
    for stale, _ in _entries(name, metrics.get(name)):
        metrics.pop(stale, None)
    entries = list(_entries(name, result))
    for key, times in Counter(key for key, _ in entries).most_common(1):
        if times > 1:
            warnings.warn(
                f"{key!r} stands for two results, since a key has a slash. Read them from {name!r}.",
                stacklevel=1,
            )
    metrics.update(entries)
    return metrics[name]


def _is_analysed(result: Any) -> bool:
    return any(isinstance(part, Interval | Slices) for _, part, _ in walk(result))


def _entries(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Interval):
        yield from ((name, result.value), (f"{name}/low", result.low), (f"{name}/high", result.high))
        return
    yield name, _plain(result)
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _entries(f"{name}/{key}", part)
    elif isinstance(result, list | tuple) and _is_analysed(result):
        for index, part in enumerate(result):
            yield from _entries(f"{name}/{index}", part)


def _plain(result: Any) -> Any:
    """As ignite stores a tensor."""
    if isinstance(result, torch.Tensor):
        return result.cpu() if result.ndim else result.item()
    return result
