"""Results for some of the samples: a slice, a resample or one sample. They may warn, or be missing."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from ignite.exceptions import NotComputableError

from ...common.nested import map_leaves
from ...common.results import Interval, Slices
from .errors import TooLargeError

MISSING = float("nan")
"""Stands for a result that there is not, until its form is known. It is told by its identity."""

# What a formula may raise for some of the samples, though it has a result for all of them.
_NO_RESULT = (NotComputableError, ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError)
_noted: ContextVar[list[str | Exception] | None] = ContextVar("noted", default=None)


@contextmanager
def computing_parts() -> Iterator[list[str | Exception]]:
    """Takes the texts of `warn_of_result`, and the errors that `or_missing` has caught.

    Unlike ``catch_warnings``, it is safe where ranks are threads.
    """
    token = _noted.set(noted := [])
    try:
        yield noted
    finally:
        _noted.reset(token)


def is_computing_parts() -> bool:
    return _noted.get() is not None


def warn_of_result(message: str, stacklevel: int = 1) -> None:
    """For a formula, which a wrapper runs many times."""
    if (noted := _noted.get()) is None:
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)
    else:
        noted.append(message)


def or_missing(compute: Callable[..., Any], *args: Any) -> Any:
    """Inside `computing_parts`, a part without a result gives `MISSING`."""
    try:
        return compute(*args)
    except _NO_RESULT as error:
        if (noted := _noted.get()) is None or isinstance(error, TooLargeError):
            raise
        noted.append(error)
        return MISSING


def in_one_form(results: Sequence[Any]) -> list[Any]:
    """With NaN in the form of the others for each that is `MISSING`, also among the members of groups."""
    known = [result for result in results if result is not MISSING]
    if known and all(type(result) is dict and result.keys() == known[0].keys() for result in known):
        columns = {
            key: in_one_form([result if result is MISSING else result[key] for result in results])
            for key in known[0]
        }
        return [{key: column[index] for key, column in columns.items()} for index in range(len(results))]
    return [_nan_like(known[0]) if result is MISSING and known else result for result in results]


def _nan_like(result: Any) -> Any:
    def leaf(value: Any) -> Any:
        if isinstance(value, Interval):
            return Interval(*map(leaf, (value.value, value.low, value.high)))
        if isinstance(value, torch.Tensor):
            return torch.full_like(value, math.nan, dtype=torch.float64)
        if isinstance(value, np.ndarray):
            return np.full(value.shape, math.nan)
        return Slices() if isinstance(value, Slices) else math.nan

    return map_leaves(leaf, result, is_leaf=lambda part: isinstance(part, Slices))
