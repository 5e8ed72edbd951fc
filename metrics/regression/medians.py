"""Medians of errors. They keep one float64 for each sample."""

import math
from typing import Any

import numpy as np
import torch

from ..core.inputs import PairBatch
from ..core.metric import Metric, Terms, Totals
from ..core.settings import COMPUTE_FN
from ..kernels.terms import relative
from ..statistics import Samples
from ..statistics.weights import in_whole_numbers, weights_of
from .inputs import Elements


def median(values: torch.Tensor, weights: np.ndarray | None = None) -> float:
    """Of an even number of values it is the mean of the middle two, where torch's is the lower one."""
    numbers = values.numpy()
    if weights is not None:
        order = numbers.argsort()
        up_to = in_whole_numbers(weights[order])[0].cumsum()
        middle = int(np.searchsorted(2 * up_to, up_to[-1]))
        numbers = numbers[order[middle : middle + 1 + (2 * up_to[middle] == up_to[-1])]]
    # NumPy's own median partitions at three places, and only a partition at one is vectorised.
    half = len(numbers) // 2
    numbers = np.partition(numbers, half)
    if np.isnan(numbers[half:].max()):
        return math.nan
    return (
        float(numbers[half]) if len(numbers) % 2 else (float(numbers[:half].max()) + float(numbers[half])) / 2
    )


class MedianAbsoluteError(Metric):
    """The median of the absolute errors, as a float.

    ::

        median(|y - y_pred|)

    It takes ``(y_pred, y)`` of any one shape, and each element is a sample. The median of an even number of
    errors is the mean of the middle two. It keeps all samples.

    >>> metric = MedianAbsoluteError()
    >>> metric.update(([0.0, 0.0, 0.0, 0.0], [1.0, -2.0, 3.0, 100.0]))
    >>> metric.compute()
    2.5
    """

    inputs = Elements()
    terms_are_per_sample = True
    compute_fn = COMPUTE_FN

    def terms(self, batch: PairBatch) -> Terms:
        return {"errors": Samples(batch.error.abs(), ordered=False)}

    def formula(self, total: Totals) -> Any:
        return median(total.errors[0], weights_of(total.errors))


class MedianAbsolutePercentageError(Metric):
    """The median of the absolute errors in percent of their targets, as a float.

    ::

        100 median(|y - y_pred| / |y|)

    It takes ``(y_pred, y)`` of any one shape, and each element is a sample. For a target of 0 the ratio is
    infinite, or 0 if the prediction is 0 too. It keeps all samples. `Weighted` refuses this metric.

    >>> metric = MedianAbsolutePercentageError()
    >>> metric.update(([1.0, 3.0, 1.0], [1.0, 4.0, 0.0]))
    >>> metric.compute()
    25.0
    """

    inputs = Elements()
    _unfit_for = ("Weighted",)
    terms_are_per_sample = True
    compute_fn = COMPUTE_FN

    def terms(self, batch: PairBatch) -> Terms:
        return {"ratios": Samples(relative(batch.error, batch.y).abs_(), ordered=False)}

    def formula(self, total: Totals) -> Any:
        return 100 * median(*total.ratios)
