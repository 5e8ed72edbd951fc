"""Combines the ranks' values in rank order, so that every rank gets the same bits."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from numbers import Number
from operator import getitem
from typing import Any

import torch

from ...common.nested import map_leaves, walk
from ..errors import MismatchError, table_by_rank

_ELEMENTWISE = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
OPERATIONS = tuple(_ELEMENTWISE)


def combine(values: Sequence[Any], op: str) -> Any:
    # A container comes before what it holds, so the walk goes only where all ranks have something.
    for keys, _, _ in walk(values[0]):
        forms = {rank: _form(reduce(getitem, keys, value)) for rank, value in enumerate(values)}
        if len(set(forms.values())) > 1:
            raise MismatchError(f"all_reduce needs values of one form on all ranks:{table_by_rank(forms)}")
    return map_leaves(lambda *by_rank: _combine_leaves(by_rank, op), *values)


def _combine_leaves(values: Sequence[Any], op: str) -> Any:
    if isinstance(values[0], torch.Tensor):
        return _combine_tensors(values, op)
    if isinstance(values[0], Number):
        return _combine_numbers(values, op)
    raise TypeError(f"all_reduce takes numbers, tensors, and lists and dicts of them, got {values[0]!r}")


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {sorted(map(repr, value))}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return "a number" if isinstance(value, Number) else f"a {type(value).__name__}"


def _combine_numbers(values: Sequence[Any], op: str) -> Any:
    if any(value != value for value in values):
        return math.nan
    if op == "mean":
        return sum(values) / len(values)
    return {"sum": sum, "prod": math.prod, "min": min, "max": max}[op](values)


def _combine_tensors(values: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    """As in torch.sum, a sum or product of integers is int64. Floats are widened on the way."""
    dtype, device = values[0].dtype, values[0].device
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    wide = torch.int64 if is_integer else torch.complex128 if dtype.is_complex else torch.float64
    result = reduce(_ELEMENTWISE[op], (value.cpu().to(wide) for value in values))
    if op == "mean":
        result = result.double() / len(values) if is_integer else result / len(values)
    return (result if is_integer and op not in ("min", "max") else result.to(dtype)).to(device)
