"""Collects for a metric whose terms have a row for each sample: once for the batch, whatever its keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch

from ...core.errors import NoRowsError
from ...core.inputs import Batch, Inputs
from ...core.metric import Metric, Terms
from ...core.overrides import overrides, terms_can_wait
from ...core.state import State
from ...statistics import Count, Invalid, Samples, Statistic
from ...statistics.flags import Flag
from ...statistics.keys import key_of
from ..ledger.entries import KeyedSamples
from ..ledger.ledger import SEEN, UNWEIGHTED, Keyed, Ledger
from ..ledger.tables import Table
from .collector import Collector, Columns, in_words
from .columns import Role, Use
from .routes import Delivery
from .shortcut import Shortcut

MOST_BYTES = 1 << 30
_LEDGER = "ledger"
_BEFORE_KEYS = "; "

_Part = tuple[tuple[torch.Tensor, ...], Any]
"""A metric's inputs, and the indices of the samples that their rows belong to."""


@dataclass(frozen=True)
class _WithColumns(Inputs):
    """A metric's inputs, which are unpacked already, and after them a column for each wrapper."""

    inner: Inputs
    columns: int
    kinds: dict[Use, str] = field(hash=False)

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        return output

    def check(self, *tensors: torch.Tensor) -> str:
        layout = self.inner.check(*tensors[: -self.columns])
        return _BEFORE_KEYS.join([layout, in_words(self.kinds)]) if self.kinds else layout

    def _samples_at_a_time(self, *tensors: torch.Tensor) -> int | None:
        return self.inner._samples_at_a_time(*tensors[: -self.columns])


class RowCollector(Collector):
    """Its state is a `Ledger`."""

    _shortcut: Shortcut | None = None

    def take_as_before(self, output: Any) -> bool:
        if (batch := self._shortcut and self._shortcut.batch_in(output, self._metric)) is None:
            return False
        self._own_feed().accept(batch)
        self._add([batch], batch[0].shape[0])
        return True

    def prepare(
        self, delivery: Delivery, columns: Columns, count: int | None
    ) -> tuple[int, Callable[[], None]]:
        try:
            count, parts = self._parts_in(delivery, count)
        except NoRowsError as error:
            raise self._without_rows(error) from None
        inputs = _WithColumns(self._metric.inputs, len(self._uses), columns.kinds)
        if count and self.inputs != inputs:
            self._let_go_of_metric()
            self.inputs, self._feed = inputs, None
        values = [
            columns.values[use] if use in columns.values else self._numbers(count) for use in self._uses
        ]
        batches = [
            (*tensors, *(values if samples is None else (column[samples] for column in values)))
            for tensors, samples in parts
        ]
        for batch in batches:
            self._own_feed().accept(batch)
        self._shortcut = Shortcut.of(self._route, delivery.output, batches[0]) if len(batches) == 1 else None
        return count, lambda: self._add(batches, count)

    def terms(self, batch: Batch) -> Terms:
        tensors, columns = batch.tensors[: -len(self._uses)], batch.tensors[-len(self._uses) :]
        by_role = list(zip((use.role for use in self._uses), (each.cpu() for each in columns), strict=True))
        keys = [column.long().numpy() for role, column in by_role if role is not Role.WEIGHT]
        terms: dict[str, Statistic] = {"count": Count(len(columns[0]))}
        weights, counts = None, self._are_wanted([column for _, column in by_role])
        if factors := [column.double() for role, column in by_role if role is Role.WEIGHT]:
            weights, terms["bad weights"] = _product_of(factors)
            counts &= weights > 0

        samples = KeyedSamples(len(counts), keys, weights)
        tables: dict[str, Table] = {SEEN: samples.tally(counts)}
        if not counts.all():
            # Before terms sees them, so that whatever they hold does no harm.
            tensors = [tensor[np.flatnonzero(counts)] for tensor in tensors]
            weights = None if weights is None else weights[counts]
            samples = KeyedSamples(len(tensors[0]), [key[counts] for key in keys], weights)
        if len(tensors[0]):
            own = self._own_terms(tensors)
            terms |= {f"{name} flag": each for name, each in own.items() if isinstance(each, Flag)}
            try:
                tables |= self._tables(own, samples, weights is not None)
            except NoRowsError as error:
                raise self._without_rows(error) from None
        return terms | {_LEDGER: Keyed(Ledger(tables), self._check_limits)}

    def _parts_in(self, delivery: Delivery, count: int | None) -> tuple[int, list[_Part]]:
        route, locator, parts = self._route, self._locator, self._unpacked(delivery)
        rows = _rows_in(parts)
        count = locator.count_samples(route, delivery, rows) if count is None else count
        if locator.are_rows_samples(
            route, delivery, count, rows, lambda each: _rows_in(self._unpacked(each))
        ):
            # Samples that differ in shape come one by one.
            return count, [(each, None if len(parts) == 1 else [i]) for i, each in enumerate(parts)]
        cutter = locator.cutter_of_output(route, delivery, count)
        by_sample = [
            (tensors, [sample] * len(tensors[0]))
            for sample in range(count)
            for tensors in self._unpacked(Delivery(cutter.take([sample])))
        ]
        locator.note_regrouping(route, count, rows, sum(len(samples) for _, samples in by_sample))
        cutter.warn_of_doubts()
        return count, by_sample

    def _unpacked(self, delivery: Delivery) -> list[tuple[torch.Tensor, ...]]:
        metric = self._metric
        parts = []
        for tensors in map(metric.inputs._unpack_rows, metric._parts_of(delivery.after(self._route))):
            if len(lengths := {tensor.shape[0] for tensor in tensors}) > 1:
                metric.inputs.check(*tensors)
                raise NoRowsError(f"its inputs have {' and '.join(map(str, sorted(lengths)))} rows")
            if any(lengths):
                parts.append(tensors)
        return parts

    def _numbers(self, count: int) -> torch.Tensor:
        return torch.arange(self._samples, self._samples + count, device="cpu")

    def _add(self, batches: Sequence[tuple[torch.Tensor, ...]], count: int) -> None:
        feed, metric, is_first = self._own_feed(), self._metric, not self._samples
        self._samples += count
        for batch in batches:
            # The feed is set for the last batch that it has checked.
            feed.push(batch if len(batches) == 1 else feed.accept(batch))
        # So that setting an attribute of the metric folds these batches first.
        metric._rank_state.feeds[feed] = None
        # What is wrong with a user's terms shows at the first batch, and not at the end of the evaluation.
        if overrides(type(metric), "terms") and (is_first or not terms_can_wait(metric)):
            feed.fold_held()

    def _own_terms(self, tensors: Sequence[torch.Tensor]) -> Terms:
        metric = self._metric
        batch = metric.inputs.read(*tensors)
        return {**(batch.common_terms if metric._takes_common_terms else {}), **metric.terms(batch)}

    def _tables(self, terms: Terms, samples: KeyedSamples, is_weighted: bool) -> dict[str, Table]:
        tables = {}
        for name, statistic in terms.items():
            if is_weighted and isinstance(statistic, Samples) and overrides(type(self._metric), "formula"):
                raise TypeError(
                    f"Weighted cannot take {self._name_in_reports()}: its formula gets {name!r} as "
                    "Samples, which have no weights"
                )
            if not (isinstance(statistic, Flag) and statistic._count == 0):
                table = samples.table(name, statistic)
                tables[key_of(name, table.kind)] = table
        if is_weighted and "count" in terms:
            tables[UNWEIGHTED] = samples.table("count", terms["count"], is_weighted=False)
        return tables

    def _own_state(self) -> State:
        """What the keys stand for is added only now, since it is much the same for every batch."""
        self._let_go_of_metric()
        if self._samples:
            kinds = self.inputs.kinds if isinstance(self.inputs, _WithColumns) else {}
            labels = [
                self._codes.labels(kinds.get(use, "") if use.role is Role.SLICE else "")
                for use in self._levels
            ]
            numbered = next(
                (level for level, use in enumerate(self._levels) if use.role is Role.SAMPLE), None
            )
            self._rank_state.add(
                {_LEDGER: Keyed(Ledger({}, labels, numbered, self._samples), self._check_limits)}
            )
        return self._rank_state

    def _let_go_of_metric(self) -> None:
        """It may outlive many wrappers, and `per_sample` makes a collector for each batch."""
        if self._feed is not None:
            self._feed.fold_held()
            self._metric._rank_state.feeds.pop(self._feed, None)

    def _view_in(self, statistics: dict[str, Any]) -> Ledger:
        self._check_limits(ledger := statistics.get(_LEDGER, Ledger()))
        return ledger

    @property
    def _levels(self) -> list[Use]:
        return [use for use in self._uses if use.role is not Role.WEIGHT]

    def _check_limits(self, ledger: Ledger) -> None:
        slices = [level for level, use in enumerate(self._levels) if use.role is Role.SLICE]
        self._check_slices(ledger.count_keys(slices) if slices else 0)
        if len(slices) < len(self._levels) and ledger.nbytes > MOST_BYTES:
            raise ValueError(
                f"Bootstrap keeps at most {MOST_BYTES / 2**30:g} GiB of the terms of "
                f"{self._name_in_reports()}, and these samples take more. Give it fewer, or use cluster= to "
                "draw them in groups, whose terms are added up."
            )

    def _check_layout(self, layout: str) -> None:
        super()._check_layout(layout)
        # The base's check is about the metric's own samples, which are no concern here.
        if type(self._metric)._check_layout is not Metric._check_layout:
            self._metric._check_layout(layout.partition(_BEFORE_KEYS)[0])

    def _start_from(self, state: State) -> None:
        super()._start_from(state)
        self._samples = 0

    def _without_rows(self, error: NoRowsError) -> NoRowsError:
        return NoRowsError(f"{self._name_in_reports()} has no terms for each sample: {error}.")


def _rows_in(parts: Sequence[tuple[torch.Tensor, ...]]) -> int:
    return sum(tensors[0].shape[0] for tensors in parts)


def _product_of(factors: list[torch.Tensor]) -> tuple[np.ndarray, Invalid]:
    """The weights, with 0 for those that are flagged. One bad factor makes the product bad."""
    weights = reduce(lambda a, b: torch.where((a < 0) | (b < 0), torch.minimum(a, b), a * b), factors)
    values = weights.numpy(force=True)
    is_bad = ~((values >= 0) & (values < np.inf))
    flag = Invalid(torch.from_numpy(is_bad), "weights that are negative or not finite", weights)
    return np.where(is_bad, 0.0, values) if flag._count else values, flag
