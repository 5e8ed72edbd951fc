"""Errors in the units of the values."""

from typing import Any

from ..core.inputs import PairBatch
from ..core.metric import Metric, Terms, Totals
from ..exact import exponential
from ..kernels.terms import absolute_error, error
from ..statistics import Max, Sum
from .inputs import Scalars


class MeanError(Metric):
    """The mean signed error, or bias, as a float. It is positive if the predictions are too low.

    ::

        mean(y - y_pred)

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1).

    >>> metric = MeanError()
    >>> metric.update(([2.0, 2.0], [1.0, 6.0]))
    >>> metric.compute()
    1.5
    """

    inputs = Scalars()
    terms_are_per_sample = True

    def terms(self, batch: PairBatch) -> Terms:
        return {"errors": batch._sum_of(error)}

    def formula(self, total: Totals) -> Any:
        return total.errors / total.count


class ManhattanDistance(Metric):
    """The sum of the absolute errors of all samples, as a float.

    ::

        sum(|y - y_pred|)

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1).

    >>> metric = ManhattanDistance()
    >>> metric.update(([2.0, 2.0], [1.0, 6.0]))
    >>> metric.compute()
    5.0
    """

    inputs = Scalars()
    terms_are_per_sample = True

    def terms(self, batch: PairBatch) -> Terms:
        return {"errors": batch._sum_of(absolute_error)}

    def formula(self, total: Totals) -> Any:
        return total.errors


class MaximumAbsoluteError(Metric):
    """The largest absolute error of any sample, as a float.

    ::

        max(|y - y_pred|)

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). `Weighted` refuses this metric.

    >>> metric = MaximumAbsoluteError()
    >>> metric.update(([2.0, 2.0], [1.0, 6.0]))
    >>> metric.compute()
    4.0
    """

    inputs = Scalars()
    _unfit_for = ("Weighted",)
    terms_are_per_sample = True

    def terms(self, batch: PairBatch) -> Terms:
        return {"largest": Max(batch._values_of(absolute_error))}

    def formula(self, total: Totals) -> Any:
        return total.largest


class GeometricMeanAbsoluteError(Metric):
    """The geometric mean of the absolute errors, as a float.

    ::

        exp(mean(log |y - y_pred|))

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). One exact prediction makes the result 0.

    >>> metric = GeometricMeanAbsoluteError()
    >>> metric.update(([2.0, 2.0], [1.0, 6.0]))
    >>> round(metric.compute(), 12)
    2.0
    """

    inputs = Scalars()
    terms_are_per_sample = True

    def terms(self, batch: PairBatch) -> Terms:
        return {"logs": Sum(batch._values_of(absolute_error).log_())}

    def formula(self, total: Totals) -> Any:
        return exponential(total.logs / total.count)
