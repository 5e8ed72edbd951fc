"""Finds out whether the rows that a metric gets are the samples, or were made of them on the way."""

from collections.abc import Callable
from typing import Any

import torch

from ....common.arguments import identity
from ....common.nested import leaves
from ...core.metric import Metric
from .cutting import Cutter, History, lengths_in
from .routes import Delivery, Route
from .sharded import dtensors_in

_SAMPLES_TO_TRY = 32


class Locator:
    """For one route. A transform or a loss function may flatten the samples' tokens, or drop some.

    It then has to run for each sample or slice, since its rows no longer tell where they came from.
    """

    def __init__(self) -> None:
        self._regroups = False
        self._samples_tried = 0
        self._before: History = {}
        self._after: History = {}

    def count_samples(self, route: Route, delivery: Delivery, rows: int) -> int:
        """Where no column tells how many there are."""
        if not _may_regroup(route, delivery):
            return rows
        lengths = list(lengths_in(delivery.output, route[-1]._skip_unrolling))
        if rows in lengths[:1] or not lengths:
            return rows
        # The first entry may be a model's several outputs, or no batch at all.
        is_regrouping = self._regroups or _says_it_regroups(route[-1])
        others = lengths_in(delivery.output, route[-1]._skip_unrolling, rows)
        return rows if rows in others and not is_regrouping else lengths[0]

    def are_rows_samples(
        self, route: Route, delivery: Delivery, count: int, rows: int, rows_of: Callable[[Delivery], int]
    ) -> bool:
        """Raises if they are not, and nothing on the route can have regrouped them."""
        if not (count and _may_regroup(route, delivery)):
            if rows != count:
                raise wrong_length(route, rows, count)
            return True
        if rows != count or self._regroups or _says_it_regroups(route[-1]):
            return False
        if self._samples_tried >= _SAMPLES_TO_TRY or count == 1:
            return True
        # By chance a mask may keep as many tokens as there are sequences.
        self._samples_tried += count
        cutter = self.cutter_of_output(route, delivery, count)
        try:
            lengths = [rows_of(Delivery(cutter.take([i]))) for i in range(min(count, _SAMPLES_TO_TRY))]
            if set(lengths) == {1}:
                return True
            lengths += [rows_of(Delivery(cutter.take([i]))) for i in range(len(lengths), count)]
            # Not a single sample, whose batch dimension squeeze() would take.
            most = Delivery(cutter.take(range(count - 1)))
            is_transposed = (
                count > 2 and rows_of(most) == count and _size(most, route) < _size(delivery, route)
            )
        except Exception:
            # A transform that cannot take a part of the batch has not shown that it regroups.
            return True
        if is_transposed and sum(lengths) != rows:
            self._samples_tried = 0
            raise ValueError(
                f"The samples are not the first dimension of what {type(route[-1]).__name__} gets"
            )
        return sum(lengths) != rows

    def note_regrouping(self, route: Route, count: int, rows: int, rows_of_parts: int) -> None:
        if rows_of_parts != rows:
            raise wrong_length(route, rows, count)
        self._regroups = True

    def cutter_of_output(self, route: Route, delivery: Delivery, count: int) -> Cutter:
        return Cutter(delivery.output, count, route[-1]._skip_unrolling, self._before)

    def cutter_of_input(self, route: Route, delivery: Delivery, count: int) -> Cutter:
        return Cutter(delivery.after(route), count, route[-1]._skip_unrolling, self._after)


def wrong_length(route: Route, rows: int | None, count: int) -> ValueError:
    return ValueError(
        f"{type(route[-1]).__name__} is given {rows or 'no'} rows for {count} samples. It needs a row for "
        "each, and so does every column. A mean of single numbers takes them as (N, 1)."
    )


def _size(delivery: Delivery, route: Route) -> int:
    """That of the metric's first tensor. It stays the same if a transform takes that from elsewhere."""
    return next((leaf.numel() for _, leaf in leaves(delivery.after(route)) if torch.is_tensor(leaf)), 0)


def _may_regroup(route: Route, delivery: Delivery) -> bool:
    # A transform that takes DTensors may communicate, so it runs once.
    if dtensors_in(delivery.output):
        return False
    metrics: list[Any] = [step for step in route if isinstance(step, Metric)]
    has_transform = any(each._output_transform is not identity for each in metrics)
    return has_transform or route[-1]._may_lack_rows or _says_it_regroups(route[-1])


def _says_it_regroups(metric: Metric) -> bool:
    """Its transform makes rows of tokens, or its inputs make rows of boxes."""
    return hasattr(metric._output_transform, "_regroups_rows") or hasattr(metric.inputs, "_regroups_rows")
