"""A metric whose samples have weights."""

from collections.abc import Sequence
from typing import Any

from ignite.metrics import Metric as IgniteMetric

from ...common.columns import Column, check_column
from .collecting.collector import View
from .collecting.columns import Role, Use
from .wrapper import Evaluator, Wrapper


class Weighted(Wrapper):
    """A metric with a weight for each sample, like scikit-learn's ``sample_weight``.

    >>> from instep.metrics import Accuracy
    >>> metric = Weighted(Accuracy(), "weight")
    >>> metric.update({"y_pred": [1, 0], "y": [1, 1], "weight": [1.5, 0.5]})
    >>> metric.compute()
    0.75

    A weight covers all the pixels or tokens of its sample. Totals are exact, so whole weights give the same
    bits as repeating the samples. A weight of 0 leaves its sample out, even if the sample holds NaN.
    ``num_samples`` counts the other samples, without their weights. A weight that is negative or not finite
    makes ``compute`` raise on all ranks.

    A result that is a table of counts is int64 if all the counts are whole, and otherwise float64. Only the
    cells that were hit are stored, and at ``compute`` every rank receives those of all ranks.

    Attached to an engine, it writes what the metric itself would write.

    Args:
        metric: Any metric that is made of means, sums or counts, or one for which scikit-learn takes
            weights: the confusion matrices, kappa, the curves, R² and the median absolute error. A `Loss`
            needs a loss function with ``reduction="none"``.
        weight: The column of weights: a key of a dict output, an index into a tuple, or a function of the
            output.

    Raises:
        TypeError: For the other medians, the rank correlations, `MaximumAbsoluteError`, micro `Bleu`,
            `EpochMetric`, the clustering scores, `FID`, `HSIC`, `MaximumMeanDiscrepancy` and
            `from_torchmetrics`, and for a class of your own that does not set ``terms_are_per_sample``.
    """

    def __init__(self, metric: IgniteMetric, weight: Column) -> None:
        super().__init__(metric, Use(Role.WEIGHT, "Weighted's weight", check_column("weight", weight)))
        self._metrics_result_mode = metric._metrics_result_mode

    def _result_of(self, views: Sequence[View], evaluate: Evaluator) -> Any:
        return evaluate(views)
