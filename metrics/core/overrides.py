"""What a user's subclass has taken over, and so what the base may no longer assume."""

from numbers import Number
from types import FunctionType
from typing import Any

import torch

_PACKAGE = __name__.removesuffix("core.overrides")


def is_overridden(metric: object, method: str) -> bool:
    """Whether that method comes from outside instep."""
    return not getattr(getattr(type(metric), method), "__module__", "").startswith(_PACKAGE)


def terms_can_wait(metric: object) -> bool:
    """Whether ``terms`` will give later what it would give now.

    A user's may read what their ``update`` has just stored, or an attribute that changes in place.
    Setting an attribute is no danger, since `Metric` folds its held batches first.
    """
    if not is_overridden(metric, "terms"):
        return True
    if is_overridden(metric, "update") or is_overridden(metric, "iteration_completed"):
        return False
    ours = ("_group", "_output_transform", "inputs")
    return all(_is_constant(value) for name, value in vars(metric).items() if name not in ours)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    if isinstance(value, FunctionType):
        return not value.__closure__
    is_ours = type(value).__module__.startswith(_PACKAGE)
    return is_ours or value is None or isinstance(value, Number | str | bytes | torch.dtype | torch.device)
