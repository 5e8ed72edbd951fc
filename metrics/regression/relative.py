"""Errors relative to the size of the values."""

from typing import Any

import torch

from ..core.inputs import PairBatch
from ..core.metric import Metric, Terms, Totals
from ..statistics import Invalid, Sum, Suspect
from .inputs import Scalars


def relative(error: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """error / scale, where an exact prediction has no error even on a scale of 0."""
    return (error / scale).masked_fill_(error == 0, 0.0)


def _poles(error: torch.Tensor, scale: torch.Tensor, what: str) -> Suspect:
    return Suspect((scale == 0) & (error != 0), what)


def _zero_targets(batch: PairBatch) -> Invalid:
    return Invalid(batch.y == 0, "targets of 0, by which it cannot divide")


class _MeanOfRatios(Metric):
    inputs = Scalars()
    terms_are_per_sample = True

    def formula(self, total: Totals) -> Any:
        return total.ratios / total.count


class _SumOfRatios(Metric):
    inputs = Scalars()
    terms_are_per_sample = True

    def formula(self, total: Totals) -> Any:
        return total.ratios


class FractionalBias(_MeanOfRatios):
    """mean(2 (y - y_pred) / (y + y_pred))

    A pair of zeros adds 0. Any other pair whose sum is 0 makes the result infinite, with a warning.

    >>> metric = FractionalBias()
    >>> metric.update(([1.0, 3.0], [3.0, 3.0]))
    >>> metric.compute()
    0.5
    """

    def terms(self, batch: PairBatch) -> Terms:
        both = batch.y + batch.y_pred
        return {
            "ratios": Sum(2 * relative(batch.error, both)),
            "poles": _poles(batch.error, both, "pairs with y = -y_pred, whose bias is infinite"),
        }


class FractionalAbsoluteError(_MeanOfRatios):
    """mean(2 |y - y_pred| / (|y| + |y_pred|)). A pair of zeros adds 0.

    >>> metric = FractionalAbsoluteError()
    >>> metric.update(([3.0, 0.0], [1.0, 0.0]))
    >>> metric.compute()
    0.5
    """

    def terms(self, batch: PairBatch) -> Terms:
        return {"ratios": Sum(2 * relative(batch.error.abs(), batch.y.abs() + batch.y_pred.abs()))}


class MeanNormalizedBias(_MeanOfRatios):
    """mean((y - y_pred) / y). A target of 0 makes ``compute`` raise ValueError.

    >>> metric = MeanNormalizedBias()
    >>> metric.update(([2.0, 2.0], [1.0, 4.0]))
    >>> metric.compute()
    -0.25
    """

    def terms(self, batch: PairBatch) -> Terms:
        return {"ratios": Sum(batch.error / batch.y), "zeros": _zero_targets(batch)}


class MeanAbsoluteRelativeError(_MeanOfRatios):
    """mean(|y - y_pred| / |y|). A target of 0 makes ``compute`` raise ValueError.

    >>> metric = MeanAbsoluteRelativeError()
    >>> metric.update(([2.0, 2.0], [1.0, 4.0]))
    >>> metric.compute()
    0.75
    """

    def terms(self, batch: PairBatch) -> Terms:
        return {"ratios": Sum((batch.error / batch.y).abs()), "zeros": _zero_targets(batch)}


class CanberraMetric(_SumOfRatios):
    """sum(|y - y_pred| / (|y| + |y_pred|)). A pair of zeros adds 0.

    >>> metric = CanberraMetric()
    >>> metric.update(([3.0, 3.0], [1.0, 5.0]))
    >>> metric.compute()
    0.75
    """

    def terms(self, batch: PairBatch) -> Terms:
        return {"ratios": Sum(relative(batch.error.abs(), batch.y.abs() + batch.y_pred.abs()))}


class WaveHedgesDistance(_SumOfRatios):
    """sum(|y - y_pred| / max(y, y_pred))

    A pair of zeros adds 0. Any other pair whose maximum is 0 makes the result infinite, with a warning.

    >>> metric = WaveHedgesDistance()
    >>> metric.update(([2.0, 2.0], [1.0, 8.0]))
    >>> metric.compute()
    1.25
    """

    def terms(self, batch: PairBatch) -> Terms:
        # Adding 0.0 turns -0.0 into 0.0, so that the sign of a zero does not pick that of the infinity.
        larger = torch.maximum(batch.y, batch.y_pred) + 0.0
        return {
            "ratios": Sum(relative(batch.error.abs(), larger)),
            "poles": _poles(batch.error, larger, "pairs whose maximum is 0, and whose distance is infinite"),
        }
