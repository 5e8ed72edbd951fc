"""Ratios of counts, and their means, rounded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import compress

import numpy as np
import torch

_PLACES = 160
_PLACES_IN_ARRAYS = 80


@dataclass(frozen=True)
class Ratios:
    """Fractions of Python's integers, which cannot overflow. As in ignite, 0 / 0 is 0."""

    numerators: Sequence[int]
    denominators: Sequence[int]

    def each(self) -> list[float]:
        return [n / d if n else 0.0 for n, d in zip(self.numerators, self.denominators, strict=True)]

    def tensor(self) -> torch.Tensor:
        return torch.tensor(self.each(), dtype=torch.float64, device="cpu")

    def pooled(self) -> float:
        """All numerators over all denominators."""
        return sum(self.numerators) / (sum(self.denominators) or 1)

    def mean(self, weights: Sequence[int] | None = None) -> float:
        """The float nearest to the exact mean."""
        if weights is None:
            return self.sum_over(len(self.numerators))
        weighted = [n * weight for n, weight in zip(self.numerators, weights, strict=True)]
        return Ratios(weighted, self.denominators).sum_over(sum(weights) or 1)

    def sum_over(self, divisor: int) -> float:
        """The float nearest to the exact sum / divisor."""
        # A common denominator can have millions of digits. Bounds on the sum nearly always round alike.
        lower, scale = sum((n << _PLACES) // d for n, d in self._nonzero()), divisor << _PLACES
        if lower / scale == (lower + len(self.numerators)) / scale:
            return lower / scale
        return float(sum(Fraction(n, d) for n, d in self._nonzero()) / divisor)

    def _nonzero(self) -> Iterator[tuple[int, int]]:
        return compress(zip(self.numerators, self.denominators, strict=True), self.numerators)


def sum_of_quotients(groups: Sequence[tuple[np.ndarray, np.ndarray, int]]) -> float:
    """The float nearest to the sum of all numerators / (denominators * divisor), which each group has.

    A group's quotients add up to less than 2**63.
    """
    groups = [group for group in groups if len(group[0])]
    if all(tops.dtype == np.int64 and max(len(tops), bottoms.max()) < 2**40 for tops, bottoms, _ in groups):
        lower = upper = 0
        for tops, bottoms, divisor in groups:
            total = _fixed_point_sum(tops, bottoms) << _PLACES - _PLACES_IN_ARRAYS
            lower += total // divisor
            upper += (total + (len(tops) << _PLACES - _PLACES_IN_ARRAYS)) // divisor + 1
        if lower / (1 << _PLACES) == upper / (1 << _PLACES):
            return lower / (1 << _PLACES)
    numerators = [top for tops, _, _ in groups for top in tops.tolist()]
    denominators = [bottom * divisor for _, bottoms, divisor in groups for bottom in bottoms.tolist()]
    return Ratios(numerators, denominators).sum_over(1)


def _fixed_point_sum(numerators: np.ndarray, denominators: np.ndarray) -> int:
    """Σ (n << places) // d by long division, in digits so short that nothing overflows int64."""
    width = 63 - max(len(numerators), int(denominators.max())).bit_length()
    digits, rest = np.divmod(numerators, denominators)
    total = int(digits.sum())
    for start in range(0, _PLACES_IN_ARRAYS, width):
        shift = min(width, _PLACES_IN_ARRAYS - start)
        digits, rest = np.divmod(rest << shift, denominators)
        total = (total << shift) + int(digits.sum())
    return total
