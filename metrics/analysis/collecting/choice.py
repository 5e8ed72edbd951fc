"""Finds the metrics inside a wrapper, and gives each the collector that suits it, or refuses it."""

from typing import Any

from ignite.metrics import Metric as IgniteMetric

from ....common.arguments import identity
from ....distributed.discovery import GroupLike
from ...core.composite import Composite
from ...core.metric import Metric
from ...core.metric_group import MetricGroup
from ...core.overrides import is_ours, overrides
from .by_copies import CopyCollector
from .by_rows import RowCollector
from .collector import Collector
from .columns import Role, Use
from .routes import Route

_DECLARATION = "terms_are_per_sample"


def routes_in(metric: Any, wrapper: str) -> dict[Metric, Route]:
    """For each of its leaves, in their order. Those of a wrapper inside it are that one's collectors."""
    name = type(metric).__name__
    if not isinstance(metric, IgniteMetric):
        raise TypeError(f"{wrapper} takes a metric, got {metric!r:.80}")
    if not isinstance(metric, Metric):
        raise TypeError(f"{wrapper} cannot take ignite's {name}, which has no terms. Use instep's.")
    if isinstance(metric, Collector):
        return {metric: metric._route}
    for method in ("iteration_completed", *["update"] * isinstance(metric, Composite)):
        if overrides(type(metric), method):
            raise TypeError(f"{wrapper} cannot take {name}, whose own {method} would never be called")
    if isinstance(metric, Composite):
        routes: dict[Metric, Route] = {}
        has_transform = metric._reads_columns and metric._output_transform is not identity
        is_step = has_transform or isinstance(metric, MetricGroup)
        for part in metric._parts():
            for leaf, route in routes_in(part, wrapper).items():
                routes.setdefault(leaf, (metric, *route) if is_step else route)
        if metric._shares_out_samples:
            raise TypeError(f"{wrapper} cannot take a metric that is copied for each subgroup")
        return routes
    if not metric._has_terms():
        raise TypeError(f"{wrapper} cannot take {name}, which has no terms")
    if metric._listed_attributes() or overrides(type(metric), "state_dict"):
        raise TypeError(f"{wrapper} cannot take {name}, which keeps some of its state outside terms")
    return {metric: (metric,)}


def collector_for(route: Route, wrapper: str, group: GroupLike) -> Collector:
    metric, roles = route[-1], {step.role for step in route if isinstance(step, Use)}
    name = type(metric).__name__
    if roles == {Role.SLICE}:
        if "BySlice" in metric._unfit_for:
            raise TypeError(
                f"{wrapper} cannot take {name}, whose result does not come from its samples alone"
            )
        has_rows = declares_rows(metric) and not metric._may_lack_rows
        return (RowCollector if has_rows else CopyCollector)(route, group)
    if Role.WEIGHT in roles and "Weighted" in metric._unfit_for:
        raise TypeError(f"{wrapper} cannot take {name}, which has no meaning with weights")
    if not declares_rows(metric):
        why, cure = "does not declare that its terms have a row for each sample", ""
        if overrides(type(metric), "update"):
            why = "has an update of its own, in which rows could change"
        elif is_ours(type(metric).__module__):
            why = "does not keep each sample's share apart"
        else:
            cure = f" If they have, set {_DECLARATION} = True in the class, and run check_metric."
        raise TypeError(f"{wrapper} cannot take {name}, which {why}.{cure}")
    return RowCollector(route, group)


def declares_rows(metric: Metric) -> bool:
    """A declaration does not cover the ``terms``, ``inputs`` or ``update`` that a subclass has added."""
    if overrides(type(metric), "update") or not metric.terms_are_per_sample:
        return False
    for cls in type(metric).__mro__:
        if is_ours(cls.__module__):
            return is_ours(type(metric.inputs).__module__)
        if _DECLARATION in vars(cls):
            return True
        if "terms" in vars(cls):
            return False
    return False
