"""Errors of predictions of any shape."""

from collections.abc import Callable
from typing import Any

from ...distributed.arguments import check_choice
from ...distributed.discovery import GroupLike
from ..adapter import identity
from ..exact import sum_each_sample
from ..inputs import PairBatch
from ..metric import Device, Metric, Terms, Totals
from ..statistics import Count, Sum


class _MeanOfErrors(Metric):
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

    def _terms_of(self, errors: Any) -> Terms:
        return {"errors": Sum(sum_each_sample(errors)), "elements": Count(errors.numel())}

    def formula(self, total: Totals) -> Any:
        return total.errors / (total.count if self._divide_by == "rows" else total.elements)


class MeanAbsoluteError(_MeanOfErrors):
    """sum(|y - y_pred|) / n, where n counts rows, or elements with ``divide_by="elements"``.

    >>> metric = MeanAbsoluteError()
    >>> metric.update(([0.0, 0.0], [1.0, -7.0]))
    >>> metric.compute()
    4.0
    """

    def terms(self, batch: PairBatch) -> Terms:
        return self._terms_of(batch.error.abs())


class MeanSquaredError(_MeanOfErrors):
    """sum((y - y_pred)²) / n, where n counts rows, or elements with ``divide_by="elements"``.

    >>> metric = MeanSquaredError(divide_by="elements")
    >>> metric.update(([[0.0, 0.0]], [[1.0, -7.0]]))
    >>> metric.compute()
    25.0
    """

    def terms(self, batch: PairBatch) -> Terms:
        return self._terms_of(batch.error * batch.error)
