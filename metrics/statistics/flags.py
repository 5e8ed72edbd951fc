"""Flags: bad values, counted on the device and reported at ``compute`` with the ranks that saw them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .base import Gathered
from .masks import is_on_host

Report = tuple[str, int, float | None]
"""What was seen, how often, and one of the offending values."""

NOWHERE = torch.from_numpy(np.zeros(0, bool))
"""Stands for a mask of any shape that is known to be all false. No wrapper reads the rows of those."""


@dataclass
class _Sightings:
    what: str
    count: torch.Tensor | int
    example: torch.Tensor | None


class Flag(Gathered):
    """Counts where ``mask`` is true. ``what`` is a plural, such as "labels outside 0 to 9".

    If the ``values`` behind the mask are given, the report names one of the offenders.
    """

    def __init__(self, mask: torch.Tensor, what: str, values: torch.Tensor | None = None) -> None:
        self._mask, self._what, self._example = mask, what, None
        if mask is NOWHERE:
            self._count, values = 0, None
        elif mask.dtype == torch.bool and is_on_host(mask):
            self._count = int(np.count_nonzero(mask.numpy()))
            values = values if self._count else None
        else:
            self._count = torch.count_nonzero(mask)
        if values is not None and values.numel():
            self._example = torch.where(mask, values.double(), -torch.inf).amax()

    def add_to(self, state: _Sightings | None) -> _Sightings:
        if state is None:
            return _Sightings(self._what, self._count, self._example)
        example = self._example
        if state.example is not None:
            example = state.example if example is None else torch.maximum(state.example, example)
        return _Sightings(self._what, state.count + self._count, example)

    @staticmethod
    def export(state: _Sightings) -> Report | None:
        if count := int(state.count):
            return state.what, count, None if state.example is None else float(state.example)
        return None

    @staticmethod
    def merge(parts: Sequence[Report]) -> Report:
        what, _, example = parts[0]
        return what, sum(count for _, count, _ in parts), example

    @staticmethod
    def value(merged: Report) -> int:
        return merged[1]


class Invalid(Flag):
    """Counts values that have no meaning, without waiting for the device.

    If any rank has seen one, ``compute`` raises a ValueError on all ranks, until the metric is reset.

    Args:
        mask: True for each such value.
        what: What they are, as a plural for the message, such as "labels outside 0 to 9".
        values: The values behind the mask. If they are given, the message names one of them.
    """


class Suspect(Flag):
    """Counts values that have a result, but probably not the one that was meant.

    If any rank has seen one, ``compute`` warns on all ranks.

    Args:
        mask: True for each such value.
        what: What they are, as a plural for the message, such as "scores outside 0 to 1".
        values: The values behind the mask. If they are given, the message names one of them.
    """


class NaNs(Flag):
    """Counts samples that hold NaN. If there are any, ``compute`` warns, and its float results are NaN.

    The default inputs already count the samples with NaN in ``y_pred`` or ``y``.

    Args:
        mask: True for each such sample.
        what: What they are, as a plural for the message.
    """

    def __init__(self, mask: torch.Tensor, what: str = "samples with NaN") -> None:
        super().__init__(mask, what)
