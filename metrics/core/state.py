"""A metric's state: running on one rank, and merged over all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from ...common.nested import map_tensors
from ...distributed.data.shares import Mark, mark_of, warn_if_counted_again
from ...distributed.discovery import GroupLike
from ...distributed.exchange.channel import Channel
from ..statistics import Statistic, Sum
from ..statistics.base import Additive
from ..statistics.flags import Flag, Report
from ..statistics.keys import key_of, kind_of, name_of
from ..transfers import read_together
from .overrides import is_ours

Running = dict[tuple[str, type[Statistic]], Any]
"""What each statistic's ``add_to`` last returned, by its name and kind."""

_STATISTICS = Statistic.__module__.removesuffix("base")


@dataclass
class Snapshot:
    """Exported statistics, each under the key "name:Kind", so that it explains itself to an empty rank."""

    layout: str | None = None
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    gathered: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, dict[int, Report]] = field(default_factory=dict)
    """For each flag that was raised, what each rank saw."""
    saw_nan: bool = False
    """Without a report, as in a slice of samples that were reported together."""

    def add(self, name: str, kind: type[Statistic], part: Any) -> None:
        """A statistic and its subclass have one key, so the key may be there already."""
        key = key_of(name, kind)
        if issubclass(kind, Additive) and isinstance(part, dict):
            # Which of these tables it has depends on its values, and so may differ between ranks.
            for suffix, table in part.items():
                self.add(f"{name} {suffix}", kind, table)
        elif issubclass(kind, Additive):
            self.tables[key] = self.tables[key] + part if key in self.tables else part
        else:
            self.gathered[key] = (
                kind_of(key).merge([self.gathered[key], part]) if key in self.gathered else part
            )

    def plus(self, other: "Snapshot") -> "Snapshot":
        """Shares no table with either, since an exported table may be the running one."""
        tables = {key: table.copy() for key, table in (self.tables | other.tables).items()}
        for key in self.tables.keys() & other.tables.keys():
            if (own := self.tables[key]).shape != tables[key].shape:
                raise ValueError(f"Cannot add {name_of(key)} of shapes {own.shape} and {tables[key].shape}")
            tables[key] += own
        layout = other.layout if self.layout is None else self.layout
        return Snapshot(layout, tables, _merge_gathered([self.gathered, other.gathered]))

    def values(self, as_tables: bool = False) -> dict[str, Any]:
        """What the formula gets, by name."""
        parts = self.tables | self.gathered
        values = {
            name_of(key): part
            if as_tables and kind_of(key) is Sum and part.ndim > 1
            else kind_of(key).value(part)
            for key, part in parts.items()
        }
        if len(values) < len(parts):
            raise TypeError(f"terms must always give one kind of statistic for a name, got {sorted(parts)}")
        return values

    def to_plain(self) -> dict[str, Any]:
        """Only what torch.load(weights_only=True) opens."""
        tables = {key: torch.tensor(table, device="cpu") for key, table in self.tables.items()}
        return {"layout": self.layout, "tables": tables, "gathered": self.gathered}

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> "Snapshot":
        tables = {key: table.cpu().numpy().copy() for key, table in plain["tables"].items()}
        return Snapshot(plain["layout"], tables, map_tensors(torch.Tensor.cpu, plain["gathered"]))


class Holder(Protocol):
    """A feed, as a state sees it."""

    def fold_held(self) -> None: ...

    def release(self) -> None: ...


class State:
    """What one metric has seen on this rank since it was reset.

    Attributes:
        layout: What must stay the same in all batches, in words.
        restored: A loaded state. Every rank has the same one, and it is counted once.
        carried: Earlier samples that are this rank's alone.
        failure: Why it has no result until a reset, such as a fold that raised and so lost samples.
        feeds: Those that may be holding batches for it.
        merged: The state of all ranks, while a composite that has fetched it computes.
        awaits_compute: Whether it has had an update since its last result. None if nothing has told.
        reset_by: The serial of the running average's window that began it, if one did.
        mark: Of its first batch, where another rank of its group may have been given the same one.
    """

    mark: Mark | None = None
    _is_on_host = True

    def __init__(self, restored: Snapshot | None = None, carried: Snapshot | None = None) -> None:
        self.restored, self.carried = restored, carried
        self.layout = (restored and restored.layout) or (carried and carried.layout) or None
        self.failure: str | None = None
        self.feeds: dict[Holder, None] = {}
        self.merged: Snapshot | None = None
        self.saw_nan = False
        self.awaits_compute: bool | None = None
        self.reset_by: int | None = None
        self._running: Running = {}

    @property
    def is_blank(self) -> bool:
        return self.layout is None and self.restored is None and self.carried is None and self.merged is None

    def check_layout(self, layout: str | None, metric: str, source: str = "this batch") -> None:
        if layout is not None and self.layout not in (None, layout):
            raise ValueError(f"{metric} has had {self.layout} so far, but {source} has {layout}")

    def expect_from(self, feed: Holder, layout: str) -> None:
        self.feeds[feed], self.layout, self.awaits_compute = None, layout, True

    def note_first(self, inputs: Any, group: GroupLike) -> None:
        # A running average begins anew at each step, and is the same however often each sample counts.
        if not self.awaits_compute and self.mark is None and self.reset_by is None:
            self.mark = mark_of(inputs, group)

    def add(self, terms: Mapping[str, Statistic], is_on_host: bool = True) -> None:
        for name, statistic in terms.items():
            if not isinstance(statistic, Statistic):
                raise TypeError(
                    f"terms must give statistics such as Sum(...), got {type(statistic)} for {name!r}"
                )
        self._is_on_host &= is_on_host
        if not is_on_host:
            Sum._total_together(terms.values())
        for name, statistic in terms.items():
            key = (name, type(statistic))
            self._running[key] = statistic.add_to(self._running.get(key))

    def release_feeds(self) -> None:
        """Takes in what they hold, and has them check the next batch afresh."""
        for feed in self.feeds:
            feed.release()

    def snapshot(self, with_restored: bool) -> Snapshot:
        """All that it has seen, in the order of arrival."""
        return snapshots_of([self], with_restored)[0]

    def plus(self, other: "State", shares_restored: bool) -> "State":
        """A new state with the samples of both. What the other loaded may be this rank's alone."""
        own, theirs = self.snapshot(with_restored=False), other.snapshot(with_restored=not shares_restored)
        restored = self.restored
        if shares_restored and other.restored:
            restored = restored.plus(other.restored) if restored else other.restored
        both = State(restored, own.plus(theirs))
        both.awaits_compute = True
        return both

    def __getstate__(self) -> dict[str, Any]:
        # A group's feed would bring the other members along.
        self.release_feeds()
        return {**vars(self), "feeds": {}}

    def _take_in_held(self) -> None:
        for feed in self.feeds:
            feed.fold_held()
        if self.failure is not None:
            raise RuntimeError(f"{self.failure}. It has no result until it is reset.")

    def _exported(self, running: Running, with_restored: bool) -> Snapshot:
        snapshot = Snapshot(self.layout)
        for (name, kind), state in running.items():
            if (part := kind.export(state)) is not None:
                snapshot.add(name, kind, part)
        for earlier in (self.carried, self.restored if with_restored else None):
            snapshot = earlier.plus(snapshot) if earlier else snapshot
        return snapshot

    def _needs_no_copy(self) -> bool:
        """Whether a formula may have what it exports. A user's statistic may export the state itself."""
        is_new = self.restored is None and self.carried is None
        return is_new and all(kind.__module__.startswith(_STATISTICS) for _, kind in self._running)


def snapshots_of(states: Sequence[State], with_restored: bool) -> list[Snapshot]:
    """With one read from the device for all of them."""
    for state in states:
        state._take_in_held()
    running = [state._running for state in states]
    if not all(state._is_on_host for state in states):
        # A user's statistic gets its state where it left it.
        ours = [{key: each for key, each in own.items() if is_ours(key[1].__module__)} for own in running]
        running = [own | read for own, read in zip(running, read_together(ours), strict=True)]
    return [state._exported(own, with_restored) for state, own in zip(states, running, strict=True)]


def merge_states(states: Sequence[State], names: Sequence[str], tag: str, channel: Channel) -> list[Snapshot]:
    """Merges each of the states over all ranks, in one exchange."""
    with channel.guard(tag):
        snapshots = snapshots_of(states, with_restored=channel.rank == 0)
    if channel.size == 1 and all(state._needs_no_copy() for state in states):
        for name, state in zip(names, states, strict=True):
            if state.mark is not None:
                warn_if_counted_again(name, [state.mark])
        return [*map(_merged_alone, snapshots)]

    tables, gathered, facts = {}, {}, {}
    subjects = [f"the inputs of {name}{f' ({i + 1})' if i else ''}" for i, name in enumerate(names)]
    for index, (state, own) in enumerate(zip(states, snapshots, strict=True)):
        tables |= {f"{index}/{key}": table for key, table in own.tables.items()}
        if own.gathered:
            gathered[index] = own.gathered
        if own.layout is not None:
            facts[subjects[index]] = own.layout
        if state.mark is not None:
            gathered[f"mark {index}"] = state.mark
    restored = [int(state.restored.tables.get("count:Count", 0)) if state.restored else 0 for state in states]
    facts["the number of samples in the loaded state"] = ", ".join(map(str, restored))

    sums, by_rank, agreed = channel.merge(tag, tables, gathered or None, facts)
    merged = [Snapshot(agreed.get(subject)) for subject in subjects]
    for key, table in sums.items():
        index, _, key = key.partition("/")
        merged[int(index)].tables[key] = table
    if any(by_rank):
        for index, snapshot in enumerate(merged):
            warn_if_counted_again(names[index], [(value or {}).get(f"mark {index}") for value in by_rank])
            parts = [(value or {}).get(index, {}) for value in by_rank]
            snapshot.gathered = _merge_gathered(parts)
            for key in (key for key in snapshot.gathered if issubclass(kind_of(key), Flag)):
                snapshot.reports[key] = {rank: part[key] for rank, part in enumerate(parts) if key in part}
    return merged


def _merged_alone(own: Snapshot) -> Snapshot:
    """What the exchange gives on one rank, without turning the state into bytes and back."""
    # An exported table may be the running one.
    tables = {key: np.array(table, np.int64) for key, table in own.tables.items()}
    reports = {key: {0: part} for key, part in own.gathered.items() if issubclass(kind_of(key), Flag)}
    return Snapshot(own.layout, tables, own.gathered, reports)


def _merge_gathered(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: kind_of(key).merge([part[key] for part in parts if key in part]) for key in keys}
