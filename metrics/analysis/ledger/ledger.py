"""All the statistics of one metric, kept apart by keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ....common.results import Key
from ...core.state import Snapshot
from ...statistics import Max, Min, NaNs, Samples
from ...statistics.base import Gathered
from ...statistics.flags import Flag
from ...statistics.keys import kind_of, name_of, stored_by_name
from .grouping import grouped
from .tables import Rows, Sums, Table

_VERSION = 1
# No term has these names, since a formula could not read them as attributes.
SEEN = "rows seen:Count"
UNWEIGHTED = "count without weights:Count"

_FEWEST_BYTES_TO_JOIN = 1 << 18
_MOST_PIECES = 256


@dataclass(frozen=True)
class Ledger:
    """A `Table` for each statistic. Their keys have a level for each wrapper that slices or resamples.

    Attributes:
        tables: By "name:Kind". `SEEN` has every key, and counts the rows whose weight is not 0.
        labels: For each level, what the keys stand for that are not ints themselves.
        numbered: The level whose keys are the numbers of samples, if there is one.
        samples: How many of those numbers are taken.
    """

    tables: dict[str, Table] = field(default_factory=dict)
    labels: list[dict[int, Key]] = field(default_factory=list)
    numbered: int | None = None
    samples: int = 0

    @cached_property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables.values())

    @property
    def num_samples(self) -> int:
        counts = self.tables.get(UNWEIGHTED, self.tables.get("count:Count"))
        return counts.total() if isinstance(counts, Sums) else 0

    @property
    def saw_nan(self) -> bool:
        return any(
            each.kind is NaNs and isinstance(each, Sums) and each.total() for each in self.tables.values()
        )

    def count_keys(self, levels: Sequence[int]) -> int:
        if (seen := self.tables.get(SEEN)) is None:
            return 0
        return len(grouped([seen.keys[level] for level in levels], seen.length).examples)

    def split(self) -> dict[Key, "Ledger"]:
        """By the first level of keys."""
        if SEEN not in self.tables:
            return {}
        codes = np.unique(self.tables[SEEN].keys[0])
        parts: list[dict[str, Table]] = [{} for _ in codes]
        for name, table in self.tables.items():
            starts, stops = (
                np.searchsorted(table.keys[0], codes, side).tolist() for side in ("left", "right")
            )
            for part, start, stop in zip(parts, starts, stops, strict=True):
                part[name] = table.below_first_key(slice(start, stop))
        labels, *below = self.labels
        keys: list[Any] = [labels.get(code, code) for code in codes.tolist()]
        return {key: Ledger(part, below) for key, part in zip(keys, parts, strict=True)}

    def snapshot(self) -> Snapshot:
        """For the metric, once no level of keys is left."""
        tally = _Tally(saw_nan=self.saw_nan)
        for key, table in self.tables.items():
            if key not in (SEEN, UNWEIGHTED):
                value = table.value()
                # A flag is there only if it was raised.
                if value is not None and not (issubclass(table.kind, Flag) and value == 0):
                    tally.by_name[name_of(key)] = value
        return tally

    @staticmethod
    def joined(ledgers: Sequence["Ledger"]) -> "Ledger":
        by_key: dict[str, list[Table]] = {}
        for ledger in ledgers:
            for key, table in ledger.tables.items():
                by_key.setdefault(key, []).append(table)
        if len(set(map(name_of, by_key))) < len(by_key):
            raise TypeError(f"terms must always give one kind of statistic for a name, got {sorted(by_key)}")
        tables = {key: first.joined(others) if others else first for key, (first, *others) in by_key.items()}
        levels = zip(*(each.labels for each in ledgers if each.labels), strict=True)
        labels = [{code: key for each in level for code, key in each.items()} for level in levels]
        numbered = next((each.numbered for each in ledgers if each.numbered is not None), None)
        return Ledger(tables, labels, numbered, max(each.samples for each in ledgers))

    def renumbered(self, first: int) -> "Ledger":
        """With samples that are numbered from ``first``, and so cannot be taken for another ledger's."""

        def moved(table: Table) -> Table:
            keys = [key + first if level == self.numbered else key for level, key in enumerate(table.keys)]
            return replace(table, keys=keys)

        tables = {key: moved(table) for key, table in self.tables.items()} if first else self.tables
        return replace(self, tables=tables, samples=self.samples + first)


@dataclass
class _Tally(Snapshot):
    by_name: dict[str, Any] = field(default_factory=dict)

    def values(self, as_tables: bool = False) -> dict[str, Any]:
        return self.by_name


@stored_by_name
class Keyed(Gathered):
    """The statistic whose state is a `Ledger`. ``check`` sees that as it grows, and may raise."""

    def __init__(self, ledger: Ledger, check: Callable[[Ledger], None]) -> None:
        self._ledger, self._check = ledger, check

    def add_to(self, state: list[Ledger] | None) -> list[Ledger]:
        first, *later = pieces = [*(state or []), self._ledger]
        has_grown = sum(each.nbytes for each in later) > max(first.nbytes // 4, _FEWEST_BYTES_TO_JOIN)
        if not later or has_grown or len(later) > _MOST_PIECES:
            pieces = [Ledger.joined(pieces)]
            self._check(pieces[0])
        return pieces

    @staticmethod
    def export(state: list[Ledger]) -> dict[str, Any]:
        # In place, so that a large state is not there twice.
        state[:] = [Ledger.joined(state)]
        return _to_plain(state[0])

    @staticmethod
    def merge(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
        ledgers: list[Ledger] = []
        for part in parts:
            ledgers.append(Keyed.value(part).renumbered(ledgers[-1].samples if ledgers else 0))
        return _to_plain(Ledger.joined(ledgers))

    @staticmethod
    def value(merged: dict[str, Any]) -> Ledger:
        if merged["version"] != _VERSION:
            raise ValueError(f"This state has version {merged['version']}. Upgrade instep to load it.")
        tables = {key: _table_from_plain(kind_of(key), **plain) for key, plain in merged["tables"].items()}
        return Ledger(tables, merged["labels"], merged["numbered"], merged["samples"])


def _to_plain(ledger: Ledger) -> dict[str, Any]:
    tables = {
        key: {
            "form": list(table.form),
            "keys": [torch.from_numpy(level) for level in table.keys],
            "values": {name: torch.as_tensor(column, device="cpu") for name, column in table.values.items()},
            "length": table.length,
        }
        for key, table in ledger.tables.items()
    }
    return {**vars(ledger), "tables": tables, "version": _VERSION}


def _table_from_plain(kind: Any, form: Any, keys: Any, values: dict[int, Any], length: int) -> Table:
    keys = [level.numpy() for level in keys]
    if kind in (Samples, Max, Min):
        return Rows(kind, tuple(form), keys, values, length)
    return Sums(kind, tuple(form), keys, {place: limb.numpy() for place, limb in values.items()}, length)
