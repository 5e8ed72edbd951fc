"""A metric whose samples have weights."""

from collections.abc import Sequence
from typing import Any

from ignite.metrics import Metric as IgniteMetric

from ...common.columns import Column, check_column
from .collecting.collector import View
from .collecting.columns import Role, Use
from .wrapper import Evaluator, Wrapper


class Weighted(Wrapper):
    """The metric with a weight for each sample, as scikit-learn's ``sample_weight``.

    Whole weights give the bits of repeated samples. A weight covers all the pixels or tokens of its sample,
    and 0 leaves it out, whatever it holds. One that is negative or not finite makes ``compute`` raise.

    >>> from instep.metrics import Accuracy
    >>> metric = Weighted(Accuracy(), "weight")
    >>> metric.update({"y_pred": [1, 0], "y": [1, 1], "weight": [1.5, 0.5]})
    >>> metric.compute()
    0.75

    Args:
        metric: It keeps no samples for this one, so it can serve elsewhere too.
        weight: A key of the output, an index into it, or a function of it.
    """

    def __init__(self, metric: IgniteMetric, weight: Column) -> None:
        super().__init__(metric, Use(Role.WEIGHT, "Weighted's weight", check_column("weight", weight)))
        self._metrics_result_mode = metric._metrics_result_mode

    def _result_of(self, views: Sequence[View], evaluate: Evaluator) -> Any:
        return evaluate(views)
