"""A metric's state: running on one rank, merged over all ranks, and saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ...distributed.exchange.channel import Channel
from .. import statistics
from ..statistics import Statistic
from ..statistics.base import Additive
from ..statistics.flags import Flag, Report

_KINDS: dict[str, Any] = {name: getattr(statistics, name) for name in statistics.__all__}


@dataclass
class Snapshot:
    """Exported statistics, each under the key "name:Kind", so that it explains itself to an empty rank."""

    layout: str | None = None
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    gathered: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, dict[int, Report]] = field(default_factory=dict)
    """For each flag that was raised, what each rank saw."""

    def plus(self, other: "Snapshot") -> "Snapshot":
        tables = self.tables | other.tables
        tables |= {
            key: self.tables[key] + other.tables[key] for key in self.tables.keys() & other.tables.keys()
        }
        layout = other.layout if self.layout is None else self.layout
        return Snapshot(layout, tables, _merge_gathered([self.gathered, other.gathered]))

    def values(self) -> dict[str, Any]:
        """What the formula gets, by name."""
        return {_name(key): kind_of(key).value(part) for key, part in (self.tables | self.gathered).items()}

    def to_plain(self) -> dict[str, Any]:
        """Only what torch.load(weights_only=True) opens."""
        tables = {key: torch.tensor(table, device="cpu") for key, table in self.tables.items()}
        return {"layout": self.layout, "tables": tables, "gathered": self.gathered}

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> "Snapshot":
        tables = {key: table.cpu().numpy().copy() for key, table in plain["tables"].items()}
        return Snapshot(
            plain["layout"], tables, tree_map_only(torch.Tensor, torch.Tensor.cpu, plain["gathered"])
        )


class State:
    """What one metric has seen on this rank since it was reset."""

    def __init__(self, restored: Snapshot | None = None) -> None:
        self.layout = restored.layout if restored else None
        self.restored = restored
        """A loaded state. Every rank has the same one, and it is counted once."""
        self.carried: Snapshot | None = None
        """A loaded state that is this rank's alone."""
        self.loss: str | None = None
        """Why some samples are missing, if a fold has failed."""
        self._running: dict[tuple[str, type[Statistic]], Any] = {}

    def add(self, terms: Mapping[str, Statistic]) -> None:
        for name, statistic in terms.items():
            if not isinstance(statistic, Statistic):
                raise TypeError(
                    f"terms must give statistics such as Sum(...), got {type(statistic)} for {name!r}"
                )
        for name, statistic in terms.items():
            key = (name, type(statistic))
            self._running[key] = statistic.add_to(self._running.get(key))

    def snapshot(self, with_restored: bool) -> Snapshot:
        if self.loss is not None:
            raise RuntimeError(f"{self.loss}. It has no result until it is reset.")
        snapshot = Snapshot(self.layout)
        for (name, kind), running in self._running.items():
            if (part := kind.export(running)) is not None:
                parts = snapshot.tables if issubclass(kind, Additive) else snapshot.gathered
                parts[f"{name}:{kind.__name__}"] = part
        for loaded in (self.carried, self.restored if with_restored else None):
            snapshot = snapshot.plus(loaded) if loaded else snapshot
        return snapshot


def merge_states(states: Sequence[State], names: Sequence[str], tag: str, channel: Channel) -> list[Snapshot]:
    """Merges each of the states over all ranks, in one exchange."""
    tables, gathered, facts = {}, {}, {}
    with channel.guard(tag):
        for index, state in enumerate(states):
            own = state.snapshot(with_restored=channel.rank == 0)
            tables |= {f"{index}/{key}": table for key, table in own.tables.items()}
            if own.gathered:
                gathered[index] = own.gathered
            if own.layout is not None:
                facts[f"the inputs of {names[index]}"] = own.layout
    restored = [int(state.restored.tables.get("count:Count", 0)) if state.restored else 0 for state in states]
    facts["the number of samples in the loaded state"] = ", ".join(map(str, restored))

    sums, by_rank, agreed = channel.merge(tag, tables, gathered or None, facts)
    merged = [Snapshot(agreed.get(f"the inputs of {name}")) for name in names]
    for key, table in sums.items():
        index, _, key = key.partition("/")
        merged[int(index)].tables[key] = table
    if any(by_rank):
        for index, snapshot in enumerate(merged):
            parts = [(value or {}).get(index, {}) for value in by_rank]
            snapshot.gathered = _merge_gathered(parts)
            for key in (key for key in snapshot.gathered if issubclass(kind_of(key), Flag)):
                snapshot.reports[key] = {rank: part[key] for rank, part in enumerate(parts) if key in part}
    return merged


def kind_of(key: str) -> Any:
    return _KINDS[key.rpartition(":")[2]]


def _name(key: str) -> str:
    return key.rpartition(":")[0]


def _merge_gathered(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: kind_of(key).merge([part[key] for part in parts if key in part]) for key in keys}
