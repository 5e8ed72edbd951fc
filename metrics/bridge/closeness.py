"""Whether two states or two results are equal, or equal up to rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...common.nested import children

Tolerance = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | float]
"""How far the elements of two float tensors may be apart."""

_NUMERIC = torch.Tensor | np.ndarray | np.number | float


def are_close(expected: Any, found: Any, tolerance: Tolerance) -> bool:
    """Of nested values. NaN equals NaN, and objects such as figures, which cannot be compared, are alike."""
    if expected is found:
        return True
    own, theirs = children(expected), children(found)
    if own is not None and theirs is not None:
        own, theirs = dict(own), dict(theirs)
        return own.keys() == theirs.keys() and all(are_close(own[k], theirs[k], tolerance) for k in own)
    if isinstance(expected, _NUMERIC) and isinstance(found, _NUMERIC):
        return _are_close_tensors(_as_tensor(expected), _as_tensor(found), tolerance)
    if type(expected) is not type(found):
        return False
    return expected == found if isinstance(expected, int | str | bytes | torch.dtype) else True


def not_at_all(expected: torch.Tensor, found: torch.Tensor) -> float:
    return 0.0


def between_repeats(expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor | float:
    """For the same work done twice. An accelerator may add in another order each time."""
    if expected.is_cpu:
        return 0.0
    return 1024 * torch.finfo(expected.dtype).eps * expected.nan_to_num(0.0, 0.0, 0.0).abs().max()


def between_orders(expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor | float:
    """For a result from the same batches in two orders."""
    # Values that have only changed places have not been rounded, however close they are.
    if torch.equal(*(each.nan_to_num().flatten().sort().values for each in (expected, found))):
        return 0.0
    # A small value, such as a correlation, may be a difference of larger ones.
    size = expected.nan_to_num(0.0, 0.0, 0.0).abs()
    floor = size.max().clamp(max=1.0) if size.numel() > 1 else 1.0
    return torch.finfo(expected.dtype).eps * (32 * size + floor)


def between_sums(expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """For a sum that took a batch's terms at once, and one that may have taken them one by one."""
    return max(4e-4, 4 * torch.finfo(expected.dtype).eps) * expected.abs()


def between_vast_sums(expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """For a sum beside which a batch's terms are nothing."""
    return 4 * max(torch.finfo(expected.dtype).eps, torch.finfo(torch.float32).eps) * expected.abs()


def _as_tensor(value: Any) -> torch.Tensor:
    # A float may well be the item() of a float32.
    return value if isinstance(value, torch.Tensor) else torch.tensor(value)


def _are_close_tensors(expected: torch.Tensor, found: torch.Tensor, tolerance: Tolerance) -> bool:
    if expected.shape != found.shape:
        return False
    if (is_equal := expected == found).all():
        return True
    if not (expected.is_floating_point() and found.is_floating_point()):
        return False
    is_near = ((expected - found).abs() <= tolerance(expected, found)) & expected.isfinite()
    return bool((is_equal | is_near | (expected.isnan() & found.isnan())).all())
