"""A result by slice as rows and columns, for the handlers that print or draw it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.nested import Keys
from ...common.results import Slices
from .outputs import is_number
from .results import entries_of, value_of


class Selection(NamedTuple):
    """The rows that there is room for. ``gap`` says what is left out between the two lists."""

    before: list[Keys]
    gap: str
    after: list[Keys]


class SliceTable:
    """A row for each slice, and a column for each entry of the slices' dicts and short vectors.

    Attributes:
        num_samples: By row, which is the key of a slice, or the keys of a slice within slices.
        columns: By the keys that lead to it, each column's results by row. A row may have none.
    """

    def __init__(
        self, slices: Slices, longest_vector: int, labels: Callable[[int], Sequence[Any]] = range
    ) -> None:
        self.num_samples: dict[Keys, int | None] = {}
        self.columns: dict[Keys, dict[Keys, Any]] = {}
        self._longest_vector, self._labels = longest_vector, labels
        self._add(slices, (), (), None)
        # A slice without a result is one NaN, even where the others are dicts.
        if len(self.columns) > 1 and all(map(is_nan, self.columns.get((), {}).values())):
            self.columns.pop((), None)

    def select(self, column: Keys, most: int) -> Selection:
        """All rows if they fit. Otherwise those that are lowest and highest in that column."""
        rows, results = list(self.num_samples), self.columns[column]
        if len(rows) <= most:
            return Selection(rows, "", [])
        numbers = {row: value_of(each) for row, each in results.items() if is_number(value_of(each))}
        ranked = sorted((row for row in numbers if not is_nan(numbers[row])), key=numbers.__getitem__)
        if not ranked:
            return Selection(rows[:most], f"{len(rows) - most:,} more", [])
        lowest, highest = ranked[: most // 2], ranked[most // 2 :][-(most // 2) :]
        gap = f"{len(rows) - len(lowest) - len(highest):,} more"
        if without_result := len(rows) - len(ranked):
            gap += f", {without_result:,} with no result"
        return Selection(lowest, gap, highest)

    def _add(self, result: Any, row: Keys, column: Keys, num_samples: int | None) -> None:
        if isinstance(result, Slices):
            for key, part in result.items():
                self._add(part, (*row, key), column, result.num_samples.get(key))
        elif isinstance(result, Mapping):
            for key, part in result.items():
                self._add(part, row, (*column, key), num_samples)
        elif entries := entries_of(result, self._longest_vector):
            self._add(dict(zip(self._labels(len(entries)), entries, strict=True)), row, column, num_samples)
        else:
            self.num_samples[row] = num_samples
            self.columns.setdefault(column, {})[row] = result


def is_nan(result: Any) -> bool:
    return is_number(value := value_of(result)) and math.isnan(value)
