"""The results of an analysis, which metrics make and handlers show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Key = str | int | bool


@dataclass(frozen=True)
class Interval:
    """A metric's result, and the bounds of its confidence interval: three floats, or three tensors.

    >>> float(Interval(0.5, low=0.25, high=0.75))
    0.5
    """

    value: Any
    low: Any
    high: Any

    def __float__(self) -> float:
        return float(self.value)


class Slices(dict[Key, Any]):
    """A result for each slice, by sorted key.

    Attributes:
        num_samples: For each key, how many samples its result covers.
    """

    def __init__(self, results: Any = (), num_samples: Mapping[Key, int] | None = None) -> None:
        super().__init__(results)
        self.num_samples = dict(num_samples or {})
