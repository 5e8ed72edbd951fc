"""From merged flags and a formula's result to what ``compute`` returns, raises or warns."""

import math
import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ...common.nested import map_leaves
from ...distributed.errors import name_ranks
from ..exact import to_float
from ..statistics import Invalid, NaNs
from ..statistics.flags import Report
from ..statistics.keys import kind_of
from .state import Snapshot

UNTIL_RESET = " It has no result until it is reset."
_MOST_RANKS_LISTED = 8


def report_flags(metric: str, merged: Snapshot) -> bool:
    """Raises for invalid values and warns of suspect ones. Returns whether there was a NaN."""
    for key in sorted(merged.reports, key=lambda key: not issubclass(kind_of(key), Invalid)):
        message = f"{metric} was given {_sightings(merged.reports[key])}"
        if issubclass(kind_of(key), Invalid):
            raise ValueError(f"{message}.{UNTIL_RESET}")
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return merged.saw_nan or any(issubclass(kind_of(key), NaNs) for key in merged.reports)


def finish(result: Any, device: torch.device) -> Any:
    """Rounds fractions to floats, and places tensors."""

    def leaf(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device)
        return to_float(value) if isinstance(value, Fraction) else value

    return map_leaves(leaf, result)


def spoil(result: Any) -> Any:
    """Turns every float into NaN."""

    def leaf(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return torch.full_like(value, math.nan)
        if isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
            return value * math.nan
        return math.nan if isinstance(value, float | Fraction) else value

    return map_leaves(leaf, result)


def _sightings(by_rank: Mapping[int, Report]) -> str:
    what, _, example = next(iter(by_rank.values()))
    such_as = "" if example is None else f", such as {repr(example).removesuffix('.0')}"
    if len(by_rank) > _MOST_RANKS_LISTED:
        return f"{what}{such_as}: {sum(count for _, count, _ in by_rank.values())} on {name_ranks(by_rank)}"
    return f"{what}{such_as}: " + ", ".join(
        f"{count} on rank {rank}" for rank, (_, count, _) in by_rank.items()
    )
