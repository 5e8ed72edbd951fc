"""One statistic, kept apart by keys."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ...statistics import Max, Min, Samples, Sum
from ...statistics.limbs import add_by_group, as_fractions, carried, only_number
from ...statistics.weights import WeightedSamples, as_count, as_counts
from .grouping import grouped


@dataclass(frozen=True)
class Table(ABC):
    """Entries in the order of their keys.

    Attributes:
        kind: The statistic.
        form: What all entries have in common.
        keys: An int64 column for each level of keys.
        values: Columns with a row for each entry.
    """

    kind: Any
    form: tuple[Any, ...]
    keys: list[np.ndarray]
    values: dict[int, Any]
    length: int

    @abstractmethod
    def joined(self, others: Sequence["Table"]) -> "Table":
        """With the entries of the others too."""

    @abstractmethod
    def value(self) -> Any:
        """What the formula gets, once no level of keys is left."""

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in (*self.keys, *self.values.values()))

    def below_first_key(self, entries: slice | np.ndarray) -> Any:
        """Some entries, without their first key."""
        keys = [key[entries] for key in self.keys[1:]]
        values = {name: column[entries] for name, column in self.values.items()}
        length = entries.stop - entries.start if isinstance(entries, slice) else len(entries)
        return type(self)(self.kind, self.form, keys, values, length)

    def _keys_with(self, others: Sequence["Table"]) -> list[np.ndarray]:
        return [np.concatenate(level) for level in zip(*(each.keys for each in (self, *others)), strict=True)]


class Sums(Table):
    """Counts and sums, with `Limbs` as values and a shape as form. With a shape, the last key is the cell."""

    def joined(self, others: Sequence[Table]) -> "Sums":
        if (other := next((each for each in others if each.form != self.form), None)) is not None:
            raise ValueError(f"Cannot add terms of the shapes {self.form} and {other.form}")
        tables, keys = (self, *others), self._keys_with(others)
        groups = grouped(keys, sum(each.length for each in tables))
        size, limbs, start = len(groups.examples), {}, 0
        for table in tables:
            for place, limb in table.values.items():
                if place not in limbs:
                    limbs[place] = np.zeros(size, np.int64)
                # No key occurs twice in one table.
                limbs[place][groups.of_rows[start : start + table.length]] += limb
            start += table.length
        return Sums(self.kind, self.form, [key[groups.examples] for key in keys], carried(limbs), size)

    def value(self) -> Any:
        if not self.form:
            total = only_number(self.values if self.length else {})
            if self.kind is not Sum:
                return as_count(total)
            return Fraction(total) if isinstance(total, int) else total
        if self.kind is not Sum:
            return as_counts(self.form, self.keys[-1], self.values)
        size = math.prod(self.form)
        limbs = {place: add_by_group(limb, self.keys[-1], size) for place, limb in self.values.items()}
        return np.array(as_fractions(limbs, size), object).reshape(self.form).tolist()

    def total(self) -> int:
        """Of counts without weights, over all keys."""
        return sum(int(limb.sum()) << 32 * place for place, limb in self.values.items())


class Rows(Table):
    """The rows of `Samples`, or the extremes of `Max` and `Min`, with tensors as values.

    Its form says whether the formula gets them sorted, and whether the last column has their weights.
    """

    def joined(self, others: Sequence[Table]) -> "Rows":
        tables, keys = (self, *others), self._keys_with(others)
        values = {name: torch.cat([each.values[name] for each in tables]) for name in self.values}
        groups = grouped(keys, length := len(values[0]))
        if self.kind is Samples:
            order = np.argsort(groups.of_rows, kind="stable")
            values = {name: column[order] for name, column in values.items()}
            return Rows(self.kind, self.form, [key[order] for key in keys], values, length)
        extremes = values[0].numpy()[groups.examples]
        with np.errstate(invalid="ignore"):
            {Max: np.maximum, Min: np.minimum}[self.kind].at(extremes, groups.of_rows, values[0].numpy())
        keys = [key[groups.examples] for key in keys]
        return Rows(self.kind, self.form, keys, {0: torch.from_numpy(extremes)}, len(extremes))

    def value(self) -> Any:
        if not self.length:
            return None
        columns = [self.values[index] for index in range(len(self.values))]
        if self.kind is not Samples:
            return self.kind.value(self.kind.merge(columns))
        is_ordered, has_weights = self.form
        samples = Samples.value({"columns": columns, "ordered": is_ordered})
        if has_weights:
            weights, samples = samples[-1], WeightedSamples(samples[:-1])
            samples.weights = weights.numpy()
        return samples
