"""The way of an engine's output through wrappers and groups, to a metric that has terms."""

from collections.abc import Mapping
from typing import Any

import torch

from ....common.arguments import identity
from ....common.columns import is_list_of_samples, read_column
from ...core.metric import Metric
from ...core.metric_group import MetricGroup
from ...core.overrides import overrides
from .columns import Role, Use

Route = tuple[Any, ...]
"""A `Use` for each wrapper on the way, and each group or transform. Its end is the metric."""


class Delivery:
    """One output. Each transform and each column runs once, however many metrics lie beyond it."""

    def __init__(self, output: Any) -> None:
        self.output = output
        self._after: dict[Route, Any] = {(): output}
        self._columns: dict[Route, Any] = {}

    def column(self, route: Route) -> Any:
        """That of the `Use` in which the route ends."""
        # One that arranges the output has found its column on the way.
        use, output = route[-1], self.after(route)
        if route not in self._columns:
            self._columns[route] = read_column(use.name, use.column, output)
        return self._columns[route]

    def after(self, route: Route) -> Any:
        """What the route's last step hands on, or takes if it is the metric."""
        if route not in self._after:
            step, output = route[-1], self.after(route[:-1])
            if isinstance(step, Use):
                output = output.whole if isinstance(output, _PairOfDict) else output
                if step.arrange is not None:
                    entries = step.arrange(output)
                    output, self._columns[route] = entries[:-1], entries[-1]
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
    takes_any = metric._takes_any_arguments
    if takes_any and isinstance(output, _PairOfDict):
        return output.whole
    if not isinstance(output, tuple | list) or is_list_of_samples(output):
        return output
    keys = metric.required_output_keys or ()
    has_own_form = takes_any or overrides(type(metric), "update") or overrides(type(metric.inputs), "unpack")
    if len(keys) > 1 and not has_own_form:
        if len(output) > 2 and any(_takes_a_place_of_the_pair(use) for use in route if isinstance(use, Use)):
            raise ValueError(
                f"{type(metric).__name__} takes the first two entries of the output as y_pred and y, but one "
                "is a column. Put the columns after them, or give it an output_transform."
            )
        has_kwargs = len(keys) > 2 and len(output) > 2 and isinstance(output[2], Mapping)
        return tuple(output[: 2 + has_kwargs])
    uses = [use for use in route if isinstance(use, Use)]
    if any(use.arrange for use in uses):
        return output
    read = {use.column % len(output) for use in uses if isinstance(use.column, int)}
    length, shortest = len(output), max(len(keys) if takes_any else min(len(keys), 2), 1)
    while length - 1 in read and length > shortest:
        length -= 1
    return output if length == len(output) else output[0] if length == 1 else output[:length]


def _takes_a_place_of_the_pair(use: Use) -> bool:
    """Slices by the target are common."""
    return use.column == 0 or (use.column == 1 and use.role is Role.WEIGHT)
