"""The way of an engine's output through wrappers and groups, to a metric that has terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ....common.arguments import identity
from ....common.columns import is_list_of_samples, read_column
from ...core.metric import Metric
from ...core.metric_group import MetricGroup
from ...core.overrides import overrides
from .columns import Use

Route = tuple[Any, ...]
"""A `Use` for each wrapper on the way, and each group. Its end is the metric."""


class Delivery:
    """One output. Each transform and each column runs once, however many metrics lie beyond it."""

    def __init__(self, output: Any) -> None:
        self.output = output
        self._after: dict[Route, Any] = {(): output}
        self._columns: dict[Route, Any] = {}

    def column(self, route: Route) -> Any:
        """That of the `Use` in which the route ends."""
        if route not in self._columns:
            self._columns[route] = read_column(route[-1].name, route[-1].column, self.after(route))
        return self._columns[route]

    def after(self, route: Route) -> Any:
        """What the route's last step hands on, or takes if it is the metric."""
        if route not in self._after:
            step, output = route[-1], self.after(route[:-1])
            if isinstance(step, Use):
                output = output.whole if isinstance(output, _PairOfDict) else output
            elif step._output_transform is not identity:
                with torch.no_grad():
                    output = step._output_transform(output)
            elif not isinstance(step, MetricGroup):
                output = _without_columns(output, step, route)
            if isinstance(step, MetricGroup) and isinstance(output, Mapping):
                output = _PairOfDict.of(step._from_mapping(output), output)
            self._after[route] = output
        return self._after[route]


class _PairOfDict(tuple[Any, ...]):
    """A group hands its members the pair if it is attached, and the dict by hand. This serves as both."""

    whole: Mapping[str, Any]

    @staticmethod
    def of(pair: Any, whole: Mapping[str, Any]) -> Any:
        if pair is whole:
            return whole
        both = _PairOfDict(pair)
        both.whole = whole
        return both

    def __getitem__(self, key: Any) -> Any:
        return self.whole[key] if isinstance(key, str) else super().__getitem__(key)


def _without_columns(output: Any, metric: Metric, route: Route) -> Any:
    """``(y_pred, y, weight)`` needs no transform."""
    if not isinstance(output, tuple | list) or is_list_of_samples(output):
        return output
    keys = metric.required_output_keys or ()
    if len(keys) > 1 and not (overrides(type(metric), "update") or overrides(type(metric.inputs), "unpack")):
        has_kwargs = len(keys) > 2 and len(output) > 2 and isinstance(output[2], Mapping)
        return tuple(output[: 2 + has_kwargs])
    columns = [use.column for use in route if isinstance(use, Use)]
    read = {column % len(output) for column in columns if isinstance(column, int)}
    length = len(output)
    while length - 1 in read and length > min(max(len(keys), 1), 2):
        length -= 1
    return output if length == len(output) else output[0] if length == 1 else output[:length]


def rows_in(output: Any) -> int | None:
    """How many samples its first entry has that has any."""
    if isinstance(output, torch.Tensor | np.ndarray):
        return len(output) if output.ndim else None
    if isinstance(output, list) and is_list_of_samples(output):
        return len(output)
    if not isinstance(output, tuple | list | Mapping):
        return None
    for entry in output.values() if isinstance(output, Mapping) else output:
        if (rows := len(entry) if _lists_samples(entry) else rows_in(entry)) is not None:
            return rows
    return None


def take(output: Any, rows: Sequence[int] | np.ndarray, count: int) -> Any:
    """The output with only those rows, in each entry that has ``count`` of them."""

    def of_entry(entry: Any) -> Any:
        if isinstance(entry, torch.Tensor | np.ndarray):
            return entry[index] if entry.ndim and len(entry) == count else entry
        if _lists_samples(entry) and len(entry) == count:
            return [entry[row] for row in rows]
        return of_entries(entry)

    def of_entries(entries: Any) -> Any:
        if isinstance(entries, Mapping):
            return {key: of_entry(entry) for key, entry in entries.items()}
        if isinstance(entries, tuple | list):
            return getattr(entries, "_make", list if isinstance(entries, list) else tuple)(
                map(of_entry, entries)
            )
        return entries

    index = np.asarray(rows, np.int64)
    is_entry = not isinstance(output, tuple | list) or is_list_of_samples(output)
    return of_entry(output) if is_entry else of_entries(output)


def _lists_samples(entry: Any) -> bool:
    """A tuple of tensors is a model's several outputs."""
    return isinstance(entry, list) or (isinstance(entry, tuple) and not any(map(torch.is_tensor, entry)))
