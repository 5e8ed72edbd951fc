"""The results of an analysis, which metrics make and handlers show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Key = str | int | bool


@dataclass(frozen=True)
class Interval:
    """A metric's result, and the bounds of its confidence interval: three floats, or three tensors.

    `Bootstrap` returns it. ``float`` of an interval is its value.

    >>> float(Interval(0.5, low=0.25, high=0.75))
    0.5

    Attributes:
        value: The metric's result on the samples themselves.
        low: The lower bound of the confidence interval.
        high: The upper bound.
    """

    value: Any
    low: Any
    high: Any

    def __float__(self) -> float:
        return float(self.value)


class Slices(dict[Key, Any]):
    """What `BySlice` returns: a dict with the result for each slice, sorted by key.

    Attributes:
        num_samples: For each key, how many samples its result covers.
    """

    def __init__(self, results: Any = (), num_samples: Mapping[Key, int] | None = None) -> None:
        super().__init__(results)
        self.num_samples = dict(num_samples or {})
