"""Metrics of variances and covariances. Their raw moments are exact, so a large mean does no harm."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch

from ...common.arguments import check_number, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import PairBatch
from ..core.metric import Device, Metric, Terms, Totals
from ..core.partial_results import warn_of_result
from ..core.settings import Setting
from ..exact import Exact, divide, square_root
from ..kernels.terms import product, product_remainder
from ..statistics import Suspect
from .inputs import Scalars

_DEFAULT_EPS = 1e-8
# Below it, the part of a square that rounding leaves over is itself rounded.
_SMALLEST_EXACT_SQUARE = Fraction(1, 2**969)


def correlation(covariance: Exact, product_of_variances: Exact) -> float:
    """covariance / sqrt(product_of_variances), rounded once."""
    size = square_root(divide(covariance * covariance, product_of_variances))
    return -size if covariance < 0 else size


def _covariance(count: int, sum_of_products: Exact, sum_a: Exact, sum_b: Exact) -> Exact:
    if any(isinstance(total, float) for total in (sum_of_products, sum_a, sum_b)):
        return math.nan
    return (sum_of_products - sum_a * sum_b / count) / count


def _rounded_integers(batch: PairBatch) -> Terms:
    wide = [tensor for tensor in batch.tensors if tensor.dtype == torch.int64]
    what = "integers that float64 rounds (subtract a common offset first)"
    return {f"rounded_{i}": Suspect(each.double().long() != each, what) for i, each in enumerate(wide)}


def _warn_if_out_of_range(metric: str, count: int, values: Exact, squares: Exact) -> None:
    """Takes the sum of some values, and that of their squares."""
    if isinstance(values, float):
        return
    is_large = isinstance(squares, float)
    if is_large or ((values or squares) and squares < count * _SMALLEST_EXACT_SQUARE):
        warn_of_result(
            f"{metric} was given values too {'large' if is_large else 'small'} for float64 to hold their "
            "squares, so its result is not to be trusted. Scale y_pred and y by one factor.",
            stacklevel=4,
        )


def _check_eps(name: str, value: Any) -> float:
    if (eps := check_number(name, value, 0)) == math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return eps


class R2Score(Metric):
    """The coefficient of determination, R², as a float.

    ::

        1 - sum((y - y_pred)²) / sum((y - mean(y))²)

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). If all targets are equal, the result is -inf, or
    NaN if all predictions are right too.

    >>> metric = R2Score()
    >>> metric.update(([1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 4.0]))
    >>> metric.compute()
    0.6

    Its sums are exact, so a large mean does no harm. That holds for 0, and for float64 values between about
    1e-146 and 1e154 in size. Above that range a square overflows and the result is NaN, and below it squares
    lose bits. Integers beyond 2⁵³ are rounded to float64 first. ``compute`` warns in each of these cases.
    """

    inputs = Scalars()
    terms_are_per_sample = True

    def terms(self, batch: PairBatch) -> Terms:
        return {"errors": batch.sum_of_squared_errors, **batch.moments_of_y, **_rounded_integers(batch)}

    def formula(self, total: Totals) -> Any:
        _warn_if_out_of_range("R2Score", total.count, total.y, total.y_squared)
        variance = _covariance(total.count, total.y_squared, total.y, total.y)
        return 1 - divide(total.errors / total.count, variance)


class PearsonCorrelation(Metric):
    """Pearson's correlation coefficient of the predictions and the targets, as a float.

    ::

        cov(y_pred, y) / max(std(y_pred) std(y), eps)

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). Its sums are exact over the same range of values
    as those of `R2Score`, and it warns outside that range.

    >>> metric = PearsonCorrelation()
    >>> metric.update(([1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 4.0]))
    >>> metric.compute()
    0.8

    Args:
        eps: Makes the result 0 if one side is constant, as in ignite. It also shrinks the result where the
            product of the standard deviations is below it, so give 0 for data that varies so little. A
            warning says when the default has shrunk the result.
    """

    inputs = Scalars()
    terms_are_per_sample = True
    eps = Setting(_check_eps)

    def __init__(
        self,
        eps: float = _DEFAULT_EPS,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        self.eps = eps
        super().__init__(output_transform, device, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        return {
            **batch.moments_of_y,
            **_rounded_integers(batch),
            **batch._moments("y_pred", batch._sides[0]),
            "products": batch._products([product, product_remainder], *batch._sides),
        }

    def formula(self, total: Totals) -> Any:
        _warn_if_out_of_range("PearsonCorrelation", total.count, total.y, total.y_squared)
        _warn_if_out_of_range("PearsonCorrelation", total.count, total.y_pred, total.y_pred_squared)
        covariance = _covariance(total.count, total.products, total.y_pred, total.y)
        of_y = _covariance(total.count, total.y_squared, total.y, total.y)
        of_y_pred = _covariance(total.count, total.y_pred_squared, total.y_pred, total.y_pred)
        if isinstance(of_y, float) or isinstance(of_y_pred, float):
            return math.nan
        if covariance and self.eps == _DEFAULT_EPS and 0 < of_y * of_y_pred < Fraction(self.eps) ** 2:
            warn_of_result(
                f"The values vary so little that eps={self.eps} shrinks PearsonCorrelation. Pass eps=0.",
                stacklevel=3,
            )
        return correlation(covariance, max(of_y * of_y_pred, Fraction(self.eps) ** 2))
