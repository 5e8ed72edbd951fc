"""Collects slices for any metric that has terms: each slice's samples go to a copy of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ....common.nested import leaves
from ....common.results import Key
from ...core.composite import takes_a_feed
from ...core.metric import Metric
from ...core.state import Snapshot, State
from ...core.stateful import stand_in_for
from ...statistics import NaNs
from ...statistics.base import Gathered
from ...statistics.flags import Flag
from ...statistics.keys import key_of, kind_of, stored_by_name
from ..ledger.grouping import grouped
from .collector import Collector, Columns, in_words
from .columns import Role
from .cutting import Cutter
from .routes import Delivery

_Keys = tuple[Key, ...]
_SLICES = "slices"
_MOST_BYTES_HELD = 1 << 26
_OF_EACH_COPY = ("_rank_state", "_feed", "_metric_identity", "_group", "num_samples")


@stored_by_name
class Sliced(Gathered):
    """A plain `Snapshot` for each tuple of keys."""

    def add_to(self, state: Any) -> Any:
        raise TypeError("The copies hold the running states")

    @staticmethod
    def export(state: Any) -> Any:
        return state

    @staticmethod
    def merge(parts: Sequence[dict[_Keys, Any]]) -> dict[_Keys, Any]:
        merged: dict[_Keys, Snapshot] = {}
        for part in map(Sliced.value, parts):
            for keys, snapshot in part.items():
                merged[keys] = merged[keys].plus(snapshot) if keys in merged else snapshot
        return {keys: snapshot.to_plain() for keys, snapshot in merged.items()}

    @staticmethod
    def value(merged: dict[_Keys, Any]) -> dict[_Keys, Snapshot]:
        return {keys: Snapshot.from_plain(plain) for keys, plain in merged.items()}


@dataclass(frozen=True)
class Snapshots:
    """A `View` of the copies of all ranks.

    Attributes:
        copies: This rank's. Their ``update`` may have set attributes that their formula reads.
    """

    by_keys: dict[_Keys, Snapshot] = field(default_factory=dict)
    copies: dict[_Keys, Metric] = field(default_factory=dict)

    @property
    def num_samples(self) -> int:
        return sum(int(each.tables.get("count:Count", 0)) for each in self.by_keys.values())

    @property
    def saw_nan(self) -> bool:
        return any(issubclass(kind_of(key), NaNs) for each in self.by_keys.values() for key in each.gathered)

    def split(self) -> dict[Key, "Snapshots"]:
        parts: dict[Key, Snapshots] = {}
        for keys, snapshot in self.by_keys.items():
            part = parts.setdefault(keys[0], Snapshots())
            part.by_keys[keys[1:]] = snapshot
            if keys in self.copies:
                part.copies[keys[1:]] = self.copies[keys]
        return parts

    def snapshot(self) -> Snapshot:
        return replace(self.by_keys.get((), Snapshot()), saw_nan=self.saw_nan)


class CopyCollector(Collector):
    _is_regrouped = False
    """A transform has made other rows of the samples, so it has to run for each slice."""

    def prepare(
        self, delivery: Delivery, columns: Columns, count: int | None
    ) -> tuple[int, Callable[[], None]]:
        given = delivery.after(self._route)
        rows = Cutter(count, self._metric._skip_unrolling).rows_in(given)
        count = (rows or 0) if count is None else count
        cutter = Cutter(count, self._metric._skip_unrolling)
        if rows is None or (rows != count and not self._may_regroup(count)):
            raise self._wrong_length(rows, count)
        by_keys = self._rows_by_keys(columns, count)
        if by_keys:
            self._check_layout(in_words(columns.kinds))
        if self._uses[0].role is Role.SLICE:
            self._check_slices(len(self._copies) + sum(keys not in self._copies for keys in by_keys))

        if rows == count and not (
            self._is_regrouped or hasattr(self._metric._output_transform, "_regroups_rows")
        ):
            parts = {keys: cutter.take(given, own) for keys, own in by_keys.items()}
        else:
            parts = {
                keys: Delivery(cutter.take(delivery.output, own)).after(self._route)
                for keys, own in by_keys.items()
            }
            if sum(Cutter(None, cutter.has_heads).rows_in(part) or 0 for part in parts.values()) != rows:
                raise self._wrong_length(rows, count)
            self._is_regrouped = True
        return count, lambda: self._add(parts, given, in_words(columns.kinds))

    def _rows_by_keys(self, columns: Columns, count: int) -> dict[_Keys, np.ndarray]:
        codes = [
            columns.values[use].cpu().long().numpy() if use in columns.values else np.arange(count)
            for use in self._uses
        ]
        groups = grouped(codes, count)
        labels = [self._codes.labels(columns.kinds.get(use, "")) for use in self._uses]
        levels = [
            [own.get(code, code) for code in level[groups.examples].tolist()]
            for own, level in zip(labels, codes, strict=True)
        ]
        rows = np.split(np.argsort(groups.of_rows, kind="stable"), np.bincount(groups.of_rows).cumsum())[:-1]
        return dict(zip(zip(*levels, strict=True), rows, strict=True))

    def _add(self, parts: dict[_Keys, Any], whole: Any, layout: str) -> None:
        self._follow_settings()
        for done, (keys, part) in enumerate(parts.items()):
            copy = self._copies.get(keys) or self._new_copy()
            try:
                with torch.no_grad():
                    for update in copy._parts_of(part):
                        copy.update(update)
            except Exception as error:
                if done:
                    self._rank_state.loss = f"Only some slices took a batch, since one raised {error!r}"
                raise
            self._copies[keys] = copy
        if parts:
            self._rank_state.note_first(whole, self._group)
            self._rank_state.layout, self._rank_state.awaits_compute = layout, True
        # Each copy's feed knows only what it holds itself.
        self._bytes_held += sum(each.nbytes for _, each in leaves(whole) if isinstance(each, torch.Tensor))
        if self._bytes_held > _MOST_BYTES_HELD:
            self._fold_copies()

    def _new_copy(self) -> Metric:
        copy = stand_in_for(self._metric)
        vars(copy).update(self._settings, _group=self._group)
        copy.reset()
        return copy

    def _follow_settings(self) -> None:
        """Copies share the metric's attributes, unless an ``update`` of its own may keep samples in them."""
        settings = settings_of(self._metric) if takes_a_feed(self._metric) else {}
        if any(
            name not in self._settings or self._settings[name] is not new for name, new in settings.items()
        ):
            self._fold_copies()
            self._settings = settings
            for copy in self._copies.values():
                vars(copy).update(settings)

    def _fold_copies(self) -> None:
        self._bytes_held = 0
        for copy in self._copies.values():
            copy._rank_state.release_feeds()

    def _own_state(self) -> State:
        """Flags are the collector's too, so that they are reported once and by rank."""
        earlier = self._rank_state
        own, by_keys = Snapshot(earlier.layout), {}
        for keys, copy in self._copies.items():
            snapshot = copy._own_state().snapshot(with_restored=False)
            by_keys[keys] = snapshot.to_plain()
            flags = {key: part for key, part in snapshot.gathered.items() if issubclass(kind_of(key), Flag)}
            counts = {key: part for key, part in snapshot.tables.items() if key == "count:Count"}
            own = own.plus(Snapshot(None, counts, flags))
        if by_keys:
            own.gathered[key_of(_SLICES, Sliced)] = by_keys
        state = State(earlier.restored, earlier.carried.plus(own) if earlier.carried else own)
        state.mark, state.loss = earlier.mark, earlier.loss
        return state

    def _view_in(self, statistics: dict[str, Any]) -> Snapshots:
        by_keys = statistics.get(_SLICES, {})
        if self._uses[0].role is Role.SLICE:
            self._check_slices(len(by_keys))
        if len(layouts := {each.layout for each in by_keys.values()} - {None}) > 1:
            raise ValueError(f"{self._name_in_reports()} has had {' and '.join(sorted(map(str, layouts)))}")
        return Snapshots(by_keys, self._copies)

    def _start_from(self, state: State) -> None:
        super()._start_from(state)
        self._copies: dict[_Keys, Metric] = {}
        self._settings: dict[str, Any] = {}
        self._bytes_held = 0


def settings_of(metric: Metric) -> dict[str, Any]:
    """Its attributes, but for those that make it a metric of its own."""
    return {name: value for name, value in vars(metric).items() if name not in _OF_EACH_COPY}
