"""Keeps subgroups apart as `BySlice` does, for a metric that has terms."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ignite.exceptions import NotComputableError

from ...common.arguments import identity
from ...common.results import Key
from ...distributed.discovery import GroupLike
from ..analysis.by_slice import results_of_parts, split
from ..analysis.collecting.collector import View
from ..analysis.collecting.columns import Role, Use
from ..analysis.wrapper import Evaluator, Wrapper
from ..core.composite import leaves_of
from ..core.metric import Metric
from ..core.metrics_lambda import MetricsLambda
from ..core.stateful import stand_in_for
from .subgroups import LABELS, Subgroups


class SubgroupSlices(Wrapper):
    """Its result is a dict by key. A key that was seen but has no result, as if undeclared, has None."""

    def __init__(self, metric: Metric, subgroups: Subgroups, group: GroupLike) -> None:
        metric, self._names = stand_in_for(metric), subgroups.names
        # It gets the pair as if it were updated by hand, so only a group's members transform that.
        for each in metric._operands() if isinstance(metric, MetricsLambda) else [metric]:
            vars(each).update(_output_transform=identity)
        if group is not None:
            for leaf in leaves_of(metric):
                vars(leaf).update(_group=group)
        super().__init__(metric, Use(Role.SLICE, LABELS, 2, tuple(subgroups.names), subgroups.with_keys))

    def _result_of(self, views: Sequence[View], evaluate: Evaluator) -> dict[Key, Any]:
        def result_of(own: Sequence[View]) -> Any:
            with suppress(NotComputableError):
                return evaluate(own) if any(view.num_samples for view in own) else None

        slices = split(views)
        parts = ((self._names.get(key), own) for key, own in slices.items())
        return dict(zip(slices, results_of_parts(result_of, parts, "subgroup"), strict=True))
