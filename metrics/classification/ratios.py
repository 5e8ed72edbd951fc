"""Ratios of counts, and their means, rounded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import compress

import torch

_PLACES = 160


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
