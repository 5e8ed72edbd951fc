"""Errors relative to the size of the values."""

from typing import Any

import torch

from ..core.inputs import PairBatch
from ..core.metric import Metric, Terms, Totals
from ..kernels.elements import larger
from ..kernels.rows import Term
from ..kernels.terms import absolute_error, relative
from ..statistics import Invalid, Suspect
from ..statistics.flags import NOWHERE
from .inputs import Scalars


def _fractional_bias(y_pred: Any, y: Any) -> Any:
    return 2 * relative(y - y_pred, y + y_pred)


def _canberra(y_pred: Any, y: Any) -> Any:
    return relative(absolute_error(y_pred, y), abs(y) + abs(y_pred))


def _fractional_error(y_pred: Any, y: Any) -> Any:
    return 2 * _canberra(y_pred, y)


def _normalized_bias(y_pred: Any, y: Any) -> Any:
    return (y - y_pred) / y


def _relative_error(y_pred: Any, y: Any) -> Any:
    return abs(_normalized_bias(y_pred, y))


def _wave_hedges(y_pred: Any, y: Any) -> Any:
    # Adding 0.0 turns -0.0 into 0.0, so that the sign of a zero does not pick that of the infinity.
    return relative(absolute_error(y_pred, y), larger(y, y_pred) + 0.0)


def _with_poles(batch: PairBatch, term: Term, scale: Term, what: str) -> Terms:
    ratios = batch._sum_of(term)
    is_pole = (
        NOWHERE if ratios._is_surely_finite() else (scale(batch.y, batch.y_pred) == 0) & (batch.error != 0)
    )
    return {"ratios": ratios, "poles": Suspect(is_pole, what)}


def _with_zero_targets(batch: PairBatch, term: Term) -> Terms:
    ratios = batch._sum_of(term)
    is_zero = NOWHERE if ratios._is_surely_finite() else batch.y == 0
    return {"ratios": ratios, "zeros": Invalid(is_zero, "targets of 0, by which it cannot divide")}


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
    """The mean signed error relative to the mean of the prediction and the target, as a float.

    ::

        mean(2 (y - y_pred) / (y + y_pred))

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). A pair of zeros adds 0. Any other pair whose sum
    is 0 makes the result infinite, with a warning.

    >>> metric = FractionalBias()
    >>> metric.update(([1.0, 3.0], [3.0, 3.0]))
    >>> metric.compute()
    0.5
    """

    def terms(self, batch: PairBatch) -> Terms:
        return _with_poles(
            batch, _fractional_bias, torch.add, "pairs with y = -y_pred, whose bias is infinite"
        )


class FractionalAbsoluteError(_MeanOfRatios):
    """The mean absolute error relative to the mean size of the prediction and the target, as a float.

    ::

        mean(2 |y - y_pred| / (|y| + |y_pred|))

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). A pair of zeros adds 0.

    >>> metric = FractionalAbsoluteError()
    >>> metric.update(([3.0, 0.0], [1.0, 0.0]))
    >>> metric.compute()
    0.5
    """

    def terms(self, batch: PairBatch) -> Terms:
        return {"ratios": batch._sum_of(_fractional_error)}


class MeanNormalizedBias(_MeanOfRatios):
    """The mean signed error relative to the target, as a float.

    ::

        mean((y - y_pred) / y)

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). A target of 0 makes ``compute`` raise a
    ValueError.

    >>> metric = MeanNormalizedBias()
    >>> metric.update(([2.0, 2.0], [1.0, 4.0]))
    >>> metric.compute()
    -0.25
    """

    def terms(self, batch: PairBatch) -> Terms:
        return _with_zero_targets(batch, _normalized_bias)


class MeanAbsoluteRelativeError(_MeanOfRatios):
    """The mean absolute error relative to the target, as a float. It is the MAPE as a fraction.

    ::

        mean(|y - y_pred| / |y|)

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). A target of 0 makes ``compute`` raise a
    ValueError.

    >>> metric = MeanAbsoluteRelativeError()
    >>> metric.update(([2.0, 2.0], [1.0, 4.0]))
    >>> metric.compute()
    0.75
    """

    def terms(self, batch: PairBatch) -> Terms:
        return _with_zero_targets(batch, _relative_error)


class CanberraMetric(_SumOfRatios):
    """The Canberra distance between all predictions and all targets, as a float.

    ::

        sum(|y - y_pred| / (|y| + |y_pred|))

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). A pair of zeros adds 0.

    >>> metric = CanberraMetric()
    >>> metric.update(([3.0, 3.0], [1.0, 5.0]))
    >>> metric.compute()
    0.75
    """

    def terms(self, batch: PairBatch) -> Terms:
        return {"ratios": batch._sum_of(_canberra)}


class WaveHedgesDistance(_SumOfRatios):
    """The Wave Hedges distance between all predictions and all targets, as a float.

    ::

        sum(|y - y_pred| / max(y, y_pred))

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). A pair of zeros adds 0. Any other pair whose
    maximum is 0 makes the result infinite, with a warning.

    >>> metric = WaveHedgesDistance()
    >>> metric.update(([2.0, 2.0], [1.0, 8.0]))
    >>> metric.compute()
    1.25
    """

    def terms(self, batch: PairBatch) -> Terms:
        what = "pairs whose maximum is 0, and whose distance is infinite"
        return _with_poles(batch, _wave_hedges, torch.maximum, what)
