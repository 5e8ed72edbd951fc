"""Collects slices for any metric that has terms: each slice's samples go to a copy of their own."""

import math
import warnings
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import torch

from ....common.nested import leaves
from ...core.composite import takes_a_feed
from ...core.metric import Metric, Totals
from ...core.state import Snapshot, State
from ...core.stateful import stand_in_for
from ...statistics.flags import Flag
from ...statistics.keys import key_of, kind_of
from ..ledger.grouping import grouped
from ..ledger.snapshots import Sliced, SliceKeys, Snapshots
from .collector import Collector, Columns, in_words
from .columns import Role
from .cutting import lengths_in
from .locating import wrong_length
from .routes import Delivery

_SLICES = "slices"
_MOST_BYTES_HELD = 1 << 26
_OF_EACH_COPY = ("_rank_state", "_feed", "_metric_identity", "_group", "num_samples")


class CopyCollector(Collector):
    """Its state is in the copies, until `_own_state` gathers it."""

    def prepare(
        self, delivery: Delivery, columns: Columns, count: int | None
    ) -> tuple[int, Callable[[], None]]:
        route, locator = self._route, self._locator
        if (rows := self._rows_in(delivery, count)) is None:
            raise wrong_length(route, rows, count or 0)
        count = locator.count_samples(route, delivery, rows) if count is None else count
        are_samples = locator.are_rows_samples(
            route, delivery, count, rows, lambda one: self._rows_in(one, 1) or 0
        )
        by_keys, left_out = self._rows_by_keys(columns, count)
        if by_keys or left_out:
            self._check_layout(in_words(columns.kinds))
        if self._uses[0].role is Role.SLICE:
            new = sum(keys not in self._copies for keys in by_keys) + len(left_out - self._left_out)
            self._check_slices(len(self._copies) + len(self._left_out) + new)

        cutter = (locator.cutter_of_input if are_samples else locator.cutter_of_output)(
            route, delivery, count
        )
        parts = {keys: cutter.take(own) for keys, own in by_keys.items()}
        whole = delivery.after(route)
        if left_out and by_keys:
            whole = cutter.take(np.concatenate(list(by_keys.values())))
            if not are_samples:
                rest = Delivery(whole)
                whole, rows = rest.after(route), self._rows_in(rest) or 0
        if not are_samples and by_keys:
            deliveries = {keys: Delivery(part) for keys, part in parts.items()}
            locator.note_regrouping(
                route, count, rows, sum(self._rows_in(each) or 0 for each in deliveries.values())
            )
            parts = {keys: each.after(route) for keys, each in deliveries.items()}
        cutter.warn_of_doubts()
        return count, lambda: self._add(parts, left_out, whole, in_words(columns.kinds))

    def _rows_in(self, delivery: Delivery, count: int | None = None) -> int | None:
        return next(lengths_in(delivery.after(self._route), self._metric._skip_unrolling, count), None)

    def _rows_by_keys(
        self, columns: Columns, count: int
    ) -> tuple[dict[SliceKeys, np.ndarray], set[SliceKeys]]:
        """And the keys whose samples are left out."""
        codes = [
            columns.values[use].to("cpu", torch.int64, copy=True).numpy()
            if use in columns.values
            else np.arange(count)
            for use in self._uses
        ]
        groups = grouped(codes, count)
        labels = [self._codes.labels(columns.kinds.get(use, "")) for use in self._uses]
        levels = [
            [own.get(code, code) for code in level[groups.examples].tolist()]
            for own, level in zip(labels, codes, strict=True)
        ]
        rows = np.split(np.argsort(groups.of_rows, kind="stable"), np.bincount(groups.of_rows).cumsum())[:-1]
        keys, is_wanted = [*zip(*levels, strict=True)], self._are_wanted(codes)[groups.examples]
        return dict(compress(zip(keys, rows, strict=True), is_wanted)), {*compress(keys, ~is_wanted)}

    def _add(self, parts: dict[SliceKeys, Any], left_out: set[SliceKeys], whole: Any, layout: str) -> None:
        self._follow_settings()
        for done, (keys, part) in enumerate(parts.items()):
            copy = self._copies.get(keys) or self._new_copy()
            try:
                _update(copy, part)
            except Exception as error:
                if done:
                    self._rank_state.failure = f"Only some slices took a batch, since one raised {error!r}"
                raise
            self._copies[keys] = copy
        if len(parts) > 1 and self._metric._may_lack_rows and self._uses[0].role is Role.SLICE:
            self._warn_if_parts_differ(whole, list(parts.values()))
        if parts:
            self._rank_state.note_first(whole, self._group)
        if parts or left_out:
            self._left_out |= left_out
            self._rank_state.layout, self._rank_state.awaits_compute = layout, True
        # Each copy's feed knows only what it holds itself.
        self._bytes_held += sum(each.nbytes for _, each in leaves(whole) if isinstance(each, torch.Tensor))
        if self._bytes_held > _MOST_BYTES_HELD:
            self._fold_copies()

    def _warn_if_parts_differ(self, whole: Any, parts: list[Any]) -> None:
        """A loss's means of small parts need not add up. It is tried ever more rarely, to cost little."""
        self._batches_cut += 1
        if self._batches_cut.bit_count() > 1:
            return
        expected, found = (self._result_of(outputs) for outputs in ([whole], parts))
        # bfloat16 rounds a mean by up to 0.4%.
        if math.isfinite(expected) and not math.isclose(found, expected, rel_tol=0.01, abs_tol=1e-6):
            warnings.warn(
                f"BySlice gives {self._name_in_reports()} each slice's part of a batch, but the parts' "
                "losses do not add up to the batch's, so the slices' results are off. With class weights or "
                'an ignore_index, use reduction="none", and let batch_size give the weight of the targets.',
                stacklevel=1,
            )

    def _result_of(self, outputs: list[Any]) -> float:
        copy = self._new_copy()
        for output in outputs:
            _update(copy, output)
        total = Totals(**copy._own_state().snapshot(with_restored=False).values())
        return float(copy.formula(total)) if vars(total) else math.nan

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
        own, by_keys = Snapshot(earlier.layout), {keys: Snapshot().to_plain() for keys in self._left_out}
        for keys, copy in self._copies.items():
            snapshot = copy._own_state().snapshot(with_restored=False)
            by_keys[keys] = snapshot.to_plain()
            flags = {key: part for key, part in snapshot.gathered.items() if issubclass(kind_of(key), Flag)}
            counts = {key: part for key, part in snapshot.tables.items() if key == "count:Count"}
            own = own.plus(Snapshot(None, counts, flags))
        if by_keys:
            own.gathered[key_of(_SLICES, Sliced)] = by_keys
        state = State(earlier.restored, earlier.carried.plus(own) if earlier.carried else own)
        state.mark, state.failure = earlier.mark, earlier.failure
        return state

    def _view_in(self, statistics: dict[str, Any]) -> Snapshots:
        by_keys = statistics.get(_SLICES, {})
        if self._uses[0].role is Role.SLICE:
            self._check_slices(len(by_keys))
        if len(layouts := {each.layout for each in by_keys.values()} - {None}) > 1:
            raise ValueError(f"{self._name_in_reports()} has had {' and '.join(sorted(map(str, layouts)))}")
        return Snapshots(by_keys, self._copies, next(iter(self._copies.values()), None))

    def _start_from(self, state: State) -> None:
        super()._start_from(state)
        self._copies: dict[SliceKeys, Metric] = {}
        self._left_out: set[SliceKeys] = set()
        self._settings: dict[str, Any] = {}
        self._bytes_held = self._batches_cut = 0


def _update(copy: Metric, output: Any) -> None:
    with torch.no_grad():
        for part in copy._parts_of(output):
            copy.update(part)


def settings_of(metric: Metric) -> dict[str, Any]:
    """Its attributes, but for those that make it a metric of its own."""
    return {name: value for name, value in vars(metric).items() if name not in _OF_EACH_COPY}
