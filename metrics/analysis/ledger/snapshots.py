"""The states of a metric's copies, one for each slice, where its terms cannot go into a `Ledger`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ....common.results import Key
from ...core.metric import Metric
from ...core.state import Snapshot
from ...statistics import NaNs
from ...statistics.base import Gathered
from ...statistics.keys import kind_of, stored_by_name

SliceKeys = tuple[Key, ...]


@stored_by_name
class Sliced(Gathered):
    """A plain `Snapshot` for each tuple of keys."""

    def add_to(self, state: Any) -> Any:
        raise TypeError("The copies hold the running states")

    @staticmethod
    def export(state: Any) -> Any:
        return state

    @staticmethod
    def merge(parts: Sequence[dict[SliceKeys, Any]]) -> dict[SliceKeys, Any]:
        merged: dict[SliceKeys, Snapshot] = {}
        for part in map(Sliced.value, parts):
            for keys, snapshot in part.items():
                merged[keys] = merged[keys].plus(snapshot) if keys in merged else snapshot
        return {keys: snapshot.to_plain() for keys, snapshot in merged.items()}

    @staticmethod
    def value(merged: dict[SliceKeys, Any]) -> dict[SliceKeys, Snapshot]:
        return {keys: Snapshot.from_plain(plain) for keys, plain in merged.items()}


@dataclass(frozen=True)
class Snapshots:
    """A `View` of the copies of all ranks.

    Attributes:
        copies: This rank's. Their ``update`` may have set attributes that their formula reads.
        any_copy: Lends those to the slices that this rank has not seen.
    """

    by_keys: dict[SliceKeys, Snapshot] = field(default_factory=dict)
    copies: dict[SliceKeys, Metric] = field(default_factory=dict)
    any_copy: Metric | None = None

    @property
    def num_samples(self) -> int:
        return sum(int(each.tables.get("count:Count", 0)) for each in self.by_keys.values())

    @property
    def saw_nan(self) -> bool:
        return any(issubclass(kind_of(key), NaNs) for each in self.by_keys.values() for key in each.gathered)

    def split(self) -> dict[Key, "Snapshots"]:
        parts: dict[Key, Snapshots] = {}
        for keys, snapshot in self.by_keys.items():
            part = parts.setdefault(keys[0], Snapshots(any_copy=self.any_copy))
            part.by_keys[keys[1:]] = snapshot
            if keys in self.copies:
                part.copies[keys[1:]] = self.copies[keys]
        return parts

    def snapshot(self) -> Snapshot:
        return replace(self.by_keys.get((), Snapshot()), saw_nan=self.saw_nan)
