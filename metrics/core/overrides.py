"""What a user's subclass has taken over, and so what the base may no longer assume."""

import inspect
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric as IgniteMetric

_PACKAGE = __name__.removesuffix("core.overrides")
_NOT_READ_BY_TERMS = ("_group", "_output_transform", "inputs")
_MAY_HOLD_WEIGHTS = MutableMapping | np.ndarray | torch.Tensor | torch.nn.Module | IgniteMetric


def is_ours(module: str | None) -> bool:
    return module is not None and module.startswith(_PACKAGE)


def overrides(cls: type, method: str) -> bool:
    """Whether that method of the class comes from outside instep."""
    return is_users(getattr(cls, method))


@lru_cache(maxsize=256)
def is_users(function: Any) -> bool:
    """Cached, since it is asked at every iteration."""
    return not is_ours(getattr(function, "__module__", None))


def warn_of_unused_hooks(metric: object, *hooks: str) -> None:
    """For private methods that ignite's metric calls and ours lacks. A subclass may still call its own."""
    cls = type(metric)
    if (unused := [hook for hook in hooks if hasattr(cls, hook)]) and not overrides(cls, "compute"):
        warnings.warn(
            f"{cls.__name__} defines {' and '.join(unused)}, which instep never calls. Derive it from "
            "ignite's class, or write terms and formula.",
            stacklevel=3,
        )


def terms_can_wait(metric: object) -> bool:
    """Whether ``terms`` will give later what it would give now.

    A user's may read what their ``update`` has just stored, or something that changes in place.
    Setting an attribute is no danger, since `Metric` folds its held batches first.
    """
    cls = type(metric)
    if not overrides(cls, "terms"):
        return True
    # A class that was given its terms after it was made lacks our __setattr__.
    if any(overrides(cls, method) for method in ("update", "iteration_completed", "__setattr__")):
        return False
    attributes = (value for name, value in vars(metric).items() if name not in _NOT_READ_BY_TERMS)
    return all(map(_is_constant, attributes)) and not any(map(_may_hold_weights, _named_in_terms(cls)))


def _may_hold_weights(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Number) or _may_hold_weights(item) for item in value[:1])
    return isinstance(value, _MAY_HOLD_WEIGHTS)


def _named_in_terms(cls: Any) -> Iterator[Any]:
    """The attributes of the user's classes, and the globals and enclosed variables that it mentions."""
    for base in takewhile(lambda base: not is_ours(base.__module__), cls.__mro__):
        yield from (value for name, value in vars(base).items() if not name.startswith("__"))
    if isinstance(terms := inspect.unwrap(cls.terms), FunctionType):
        for name in terms.__code__.co_names:
            yield terms.__globals__.get(name)
        for cell in terms.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                yield cell.cell_contents


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    if isinstance(value, FunctionType):
        return not value.__closure__
    is_plain = value is None or isinstance(value, Number | str | bytes | torch.dtype | torch.device)
    return is_plain or (is_ours(type(value).__module__) and not isinstance(value, IgniteMetric))
