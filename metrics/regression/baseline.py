"""Errors relative to those of always predicting the mean of all targets. They keep their samples."""

from fractions import Fraction
from typing import Any

import torch

from ..core.inputs import PairBatch
from ..core.metric import Metric, Terms, Totals
from ..core.settings import COMPUTE_FN
from ..exact import exponential
from ..statistics import Samples, Sum
from .inputs import Elements, Scalars
from .medians import median
from .relative import relative


class _AgainstTheMean(Metric):
    inputs = Scalars()

    def terms(self, batch: PairBatch) -> Terms:
        return {"samples": Samples(batch.y, batch.error)}

    def _ratios(self, total: Totals) -> torch.Tensor:
        y, error = total.samples
        mean = Sum(y).total() / total.count
        deviation = y - float(mean)
        if isinstance(mean, Fraction):
            # What rounding took from the mean matters to targets that are close to it.
            deviation -= float(mean - Fraction(float(mean)))
        return relative(error, deviation).abs()


class MedianRelativeAbsoluteError(_AgainstTheMean):
    """median(|y - y_pred| / |y - mean(y)|). The ratio of an exact prediction is 0.

    >>> metric = MedianRelativeAbsoluteError()
    >>> metric.update(([1.0, 2.0, 4.0], [0.0, 2.0, 7.0]))
    >>> metric.compute()
    0.3333333333333333
    """

    inputs = Elements()
    compute_fn = COMPUTE_FN

    def formula(self, total: Totals) -> Any:
        return median(self._ratios(total))


class GeometricMeanRelativeAbsoluteError(_AgainstTheMean):
    """exp(mean(log(|y - y_pred| / |y - mean(y)|))). The ratio of an exact prediction is 0.

    >>> metric = GeometricMeanRelativeAbsoluteError()
    >>> metric.update(([1.0, 4.0], [0.0, 8.0]))
    >>> round(metric.compute(), 12)
    0.5
    """

    def formula(self, total: Totals) -> Any:
        return exponential(Sum(self._ratios(total).log()).total() / total.count)
