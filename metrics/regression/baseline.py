"""Errors relative to those of always predicting the mean of all targets. They keep their samples."""

from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ..core.inputs import PairBatch
from ..core.metric import Metric, Terms, Totals
from ..core.settings import COMPUTE_FN
from ..exact import Exact, divide, exponential
from ..kernels.loading import load_if_large
from ..kernels.terms import relative
from ..statistics import Samples, Sum
from ..statistics.limbs import only_number, sum_by_group
from ..statistics.weights import weights_of
from .inputs import Elements, Scalars
from .medians import median


def _mean(values: torch.Tensor, total: Totals) -> Exact:
    """Of a value for each of the samples."""
    if (weights := weights_of(total.samples)) is None:
        return Sum(values).total() / total.count
    limbs = sum_by_group(values.numpy(), weights, np.zeros(len(values), np.int64), 1)
    return divide(only_number(limbs), total.count)


class _AgainstTheMean(Metric):
    inputs = Scalars()
    terms_are_per_sample = True

    def terms(self, batch: PairBatch) -> Terms:
        return {"samples": Samples(batch.y, batch.error, ordered=False)}

    def _ratios(self, total: Totals) -> torch.Tensor:
        y, error = total.samples
        load_if_large(len(y))
        mean = _mean(y, total)
        deviation = y - float(mean)
        if isinstance(mean, Fraction):
            # What rounding took from the mean matters to targets that are close to it.
            deviation -= float(mean - Fraction(float(mean)))
        return relative(error, deviation).abs_()


class MedianRelativeAbsoluteError(_AgainstTheMean):
    """The median of each error relative to that of always predicting the mean target, as a float.

    ::

        median(|y - y_pred| / |y - mean(y)|)

    It takes ``(y_pred, y)`` of any one shape, and each element is a sample. The mean is that of all targets
    on all ranks, and the ratio of an exact prediction is 0. It keeps all samples. `Weighted` refuses this
    metric.

    >>> metric = MedianRelativeAbsoluteError()
    >>> metric.update(([1.0, 2.0, 4.0], [0.0, 2.0, 7.0]))
    >>> metric.compute()
    0.3333333333333333
    """

    inputs = Elements()
    _unfit_for = ("Weighted",)
    compute_fn = COMPUTE_FN

    def formula(self, total: Totals) -> Any:
        return median(self._ratios(total))


class GeometricMeanRelativeAbsoluteError(_AgainstTheMean):
    """The geometric mean of each error relative to that of always predicting the mean target, as a float.

    ::

        exp(mean(log(|y - y_pred| / |y - mean(y)|)))

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). The mean is that of all targets on all ranks, and
    the ratio of an exact prediction is 0. It keeps all samples.

    >>> metric = GeometricMeanRelativeAbsoluteError()
    >>> metric.update(([1.0, 4.0], [0.0, 8.0]))
    >>> round(metric.compute(), 12)
    0.5
    """

    def formula(self, total: Totals) -> Any:
        return exponential(_mean(self._ratios(total).log(), total))
