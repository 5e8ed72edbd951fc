"""Errors of predictions of any shape."""

from collections.abc import Callable
from typing import Any

from ...common.arguments import check_choice, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import PairBatch, Pairs
from ..core.metric import Device, Metric, Terms, Totals
from ..exact import square_root
from ..kernels.terms import absolute_error, absolute_error_in_place
from ..statistics import Count, NaNs, Sum
from ..statistics.flags import NOWHERE


class _MeanOfErrors(Metric):
    inputs = Pairs(takes_extras=True)
    terms_are_per_sample = True
    # A NaN shows in its sample's error, which saves a pass over large inputs.
    _takes_common_terms = False

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        metrics_result_mode: str = "both",
        *,
        divide_by: str = "rows",
        group: GroupLike = None,
    ) -> None:
        check_choice("divide_by", divide_by, ("rows", "elements"))
        self._divide_by = divide_by
        super().__init__(output_transform, device, skip_unrolling, metrics_result_mode, group=group)

    def _terms_of(self, errors: Sum, batch: PairBatch) -> Terms:
        return {
            "errors": errors,
            "count": Count(batch.tensors[0].shape[0]),
            "elements": Count(batch.tensors[0].numel()),
            "nan": NaNs(NOWHERE if errors._is_surely_finite() else errors._terms[0].isnan()),
        }

    def formula(self, total: Totals) -> Any:
        return total.errors / (total.count if self._divide_by == "rows" else total.elements)


class MeanAbsoluteError(_MeanOfErrors):
    """The mean absolute error (MAE), as a float.

    ::

        sum(|y - y_pred|) / n

    It takes ``(y_pred, y)`` of one shape (N, ...).

    >>> metric = MeanAbsoluteError()
    >>> metric.update(([0.0, 0.0], [1.0, -7.0]))
    >>> metric.compute()
    4.0

    Args:
        divide_by: With "rows", n is the number of samples, as in ignite, so the errors within a sample are
            added. With "elements", n is the number of elements, as in ``torch.nn.L1Loss`` and scikit-learn.
    """

    def terms(self, batch: PairBatch) -> Terms:
        if batch._has_scalars:
            return self._terms_of(batch._sum_of(absolute_error, batch.tensors), batch)
        return self._terms_of(Sum(batch._sums_of(absolute_error_in_place)), batch)


class MeanSquaredError(_MeanOfErrors):
    """The mean squared error (MSE), as a float.

    ::

        sum((y - y_pred)²) / n

    It takes ``(y_pred, y)`` of one shape (N, ...).

    >>> metric = MeanSquaredError(divide_by="elements")
    >>> metric.update(([[0.0, 0.0]], [[1.0, -7.0]]))
    >>> metric.compute()
    25.0

    Args:
        divide_by: With "rows", n is the number of samples, as in ignite, so the errors within a sample are
            added. With "elements", n is the number of elements, as in ``torch.nn.MSELoss`` and scikit-learn.
    """

    def terms(self, batch: PairBatch) -> Terms:
        return self._terms_of(batch.sum_of_squared_errors, batch)


class RootMeanSquaredError(MeanSquaredError):
    """The root mean squared error (RMSE), as a float.

    ::

        sqrt(sum((y - y_pred)²) / n)

    It takes ``(y_pred, y)`` of one shape (N, ...).

    >>> metric = RootMeanSquaredError()
    >>> metric.update(([0.0, 0.0], [1.0, -7.0]))
    >>> metric.compute()
    5.0

    Args:
        divide_by: Whether n counts "rows" or "elements", as in `MeanSquaredError`.
    """

    def formula(self, total: Totals) -> Any:
        return square_root(super().formula(total))
