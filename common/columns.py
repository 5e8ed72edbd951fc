"""Columns: the parts of an engine's output that have one value for each sample."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import torch

Column = str | int | Callable[[Any], Any]
"""A key of a dict output, an index into a tuple, or a function of the output."""


def check_column(name: str, column: Any) -> Column:
    if isinstance(column, Integral) and not isinstance(column, bool):
        return int(column)
    if not (isinstance(column, str) or callable(column)):
        raise TypeError(
            f"{name} must be a key of the output, an index into it or a function of it, got {column!r:.80}"
        )
    return column


def read_column(name: str, column: Column, output: Any) -> Any:
    """Its values as they come. Errors call it by that name."""
    if callable(column):
        with torch.no_grad():
            return column(output)
    if isinstance(output, Mapping):
        if column not in output:
            raise ValueError(f"{name} is the key {column!r}, but the output has the keys {list(output)}")
        return output[column]
    if isinstance(column, str) and is_list_of_samples(output):
        return [read_column(name, column, sample) for sample in output]
    if isinstance(column, str):
        raise TypeError(
            f"{name} is the key {column!r}, but the output is a {type(output).__name__} and not a dict. "
            "Give an index into it, or a function of it."
        )
    if not isinstance(output, tuple | list) or is_list_of_samples(output):
        kind = "list of dicts" if isinstance(output, list) else type(output).__name__
        raise TypeError(
            f"{name} is the index {column}, but the output is a {kind} and not a tuple. "
            "Give a key or a function of it."
        )
    if not -len(output) <= column < len(output):
        raise ValueError(f"{name} is the index {column}, but the output has {len(output)} entries")
    return output[column]


def is_list_of_samples(output: Any) -> bool:
    """A dict for each sample, as MONAI's engines give."""
    return isinstance(output, list) and all(isinstance(sample, Mapping) for sample in output)
