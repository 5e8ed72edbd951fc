"""The base of `Weighted`, `BySlice` and `Bootstrap`."""

from collections.abc import Sequence
from typing import Any

from ignite.metrics import Metric as IgniteMetric

from ...common.nested import Keys
from ...distributed.discovery import is_local, lasting
from ..core.composite import Composite, common_group, leaves_of
from ..core.metric import Metric
from ..core.own_samples import NOTHING
from ..core.saved_attributes import metrics_in
from ..core.stateful import stand_in_for
from .collecting.by_copies import settings_of
from .collecting.choice import collector_for, routes_in
from .collecting.collector import Collector, View
from .collecting.columns import Use
from .collecting.routes import Delivery
from .collecting.sharded import own_part
from .ledger.snapshots import Snapshots


class Wrapper(Composite):
    """Has a `Collector` for each leaf of its metric. That metric lends only its terms and its formula.

    A wrapper inside another lends its column too. The outermost collects, and each then takes its own
    level of keys off what it is handed.
    """

    def __init__(self, metric: IgniteMetric, use: Use) -> None:
        name = type(self).__name__
        routes = routes_in(metric, name)
        if not routes:
            raise ValueError(f"{name} needs a metric with samples, but this {type(metric).__name__} has none")
        if len({"local" if is_local(leaf._group) else id(lasting(leaf._group)) for leaf in routes}) > 1:
            raise ValueError(f"The metrics inside one {name} must have one group of ranks")
        self._metric: Any = metric
        self._collectors = [collector_for((use, *route), name, leaf._group) for leaf, route in routes.items()]
        self._evaluator: Evaluator | None = None
        super().__init__(metrics_result_mode="named", group=common_group(self._collectors))

    def update(self, output: Any) -> None:
        """Adds a batch: reads the column, and passes the output on to the metric's ``output_transform``."""
        if len(self._collectors) == 1 and self._collectors[0].take_as_before(output):
            return
        output = own_part(output, [each._route for each in self._collectors], self._collectors[0]._group)
        if output is not NOTHING:
            collect(self._collectors, output)

    def _result_of(self, views: Sequence[View], evaluate: "Evaluator") -> Any:
        """From a view for each collector."""
        raise NotImplementedError

    def _combine(self) -> Any:
        views = [collector.view() for collector in self._collectors]
        evaluator = self._evaluator or Evaluator(self._metric)
        # A stand-in is asked for each slice or resample. Any other must see how its metric has changed.
        if self._collectors[0]._given is not None:
            self._evaluator = evaluator
        return self._result_of(views, evaluator)

    def _parts(self) -> Sequence[IgniteMetric]:
        return self._collectors

    def _parts_by_place(self) -> list[tuple[Keys, Any]]:
        return metrics_in({"metrics": self._collectors})

    def _parts_of(self, output: Any) -> list[Any]:
        return [output]

    def _describe(self) -> str:
        return f"{self._metric_identity}[{self._metric._describe()}]"


class Evaluator:
    """Gives a metric's result for a view of each of its leaves."""

    def __init__(self, metric: Metric) -> None:
        self._metric = stand_in_for(metric)
        self._leaves = leaves_of(self._metric)

    def __call__(self, views: Sequence[View]) -> Any:
        for leaf, view in zip(self._leaves, views, strict=True):
            if isinstance(leaf, Collector):
                leaf._given = view
                continue
            leaf._rank_state.merged = view.snapshot()
            if isinstance(view, Snapshots) and (copy := view.copies.get((), view.any_copy)) is not None:
                vars(leaf).update(settings_of(copy))
        return self._metric.compute()


def collect(collectors: Sequence[Collector], output: Any) -> int:
    """No collector takes the output until all have checked it. Returns its number of samples."""
    delivery = Delivery(output)
    columns = [collector.read_columns(delivery) for collector in collectors]
    lengths = {len(values): use.name for each in columns for use, values in each.values.items()}
    if len(lengths) > 1:
        found = " and ".join(f"{name} has {length}" for length, name in lengths.items())
        raise ValueError(f"Each column needs one value for each sample, but {found}")
    count, changes = next(iter(lengths), None), []
    for collector, own in zip(collectors, columns, strict=True):
        count, change = collector.prepare(delivery, own, count)
        changes.append(change)
    for change in changes:
        change()
    return count or 0
