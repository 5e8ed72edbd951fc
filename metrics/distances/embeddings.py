"""Kernel statistics of two sets of embeddings. Each batch gives an estimate, and the result is their mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from ignite.exceptions import NotComputableError

from ...common.arguments import check_number, identity
from ...distributed.discovery import GroupLike
from ..core.feed import Feed
from ..core.inputs import Batch, Inputs, shapes_of
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import Setting
from ..core.tensors import unpack_pair
from ..exact import square_root
from ..one_thread import one_thread
from ..statistics import Count, NaNs, Sum, Suspect

# A squared distance that is this small beside the largest may be nothing but rounding.
_NOISE = 2.0**-46


@dataclass(frozen=True)
class _WholeBatches(Inputs):
    """Gives each batch as one row, of shape (1, N, ...), so that the batches of a fold stay apart."""

    has_one_shape: bool = False
    fewest_samples: int = 1

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        x, y = unpack_pair(output, self.takes_extras)
        return (x[None], y[None]) if x.shape[0] or y.shape[0] else (x, y)

    def check(self, *tensors: torch.Tensor) -> str:
        x, y = (each[0] for each in tensors)
        if self.has_one_shape and (x.shape != y.shape or x.ndim < 2):
            raise ValueError(f"x and y must be in the same shape, (N, D, ...), got {shapes_of(x, y)}")
        if len(x) != len(y) or not (x.numel() and y.numel()):
            raise ValueError(f"x and y must have equally many samples, none empty, got {shapes_of(x, y)}")
        if len(x) < self.fewest_samples:
            raise ValueError(
                f"A batch must contain at least {self.fewest_samples} samples, got only {len(x)}. "
                "With ignore_invalid_batch=True such a batch is left out."
            )
        return ""

    def widened(self) -> Inputs:
        return replace(self, has_one_shape=False, fewest_samples=1)

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        """An estimate from some rows is no part of the batch's."""
        return False


class _MeanOverBatches(Metric):
    """It takes each batch by itself, in float64 and on one thread, so nothing else changes its bits."""

    _takes_common_terms = False
    _unfit_for = ("Weighted", "per_sample")
    _fewest_samples: ClassVar[int]

    def terms(self, batch: Batch) -> Terms:
        batches, samples = batch.tensors[0].shape[:2]
        if samples < self._fewest_samples:
            return self._terms_of_small(batches)
        with one_thread():
            terms = self._terms_of(*(each.reshape(batches, samples, -1) for each in batch.tensors))
        return {"count": Count(batches * samples), "batches": Count(batches), **terms}

    def _terms_of(self, xs: torch.Tensor, ys: torch.Tensor) -> Terms:
        """For tensors of shape (batches, samples, elements)."""
        raise NotImplementedError

    def _terms_of_small(self, batches: int) -> Terms:
        return {"count": Count(0)}

    def _own_feed(self) -> Feed:
        # A feed also checks by the metric's own inputs, which follow its settings.
        self._feed = self._feed or Feed(self.inputs.widened(), [self])
        return self._feed

    def _merged_totals(self, name: str) -> Totals:
        try:
            return super()._merged_totals(name)
        except NotComputableError:
            raise NotComputableError(
                f"{name} must have at least one batch of {self._fewest_samples} or more samples, on any rank"
            ) from None


def _as_bandwidth(name: str, value: Any, minimum: float) -> float:
    number = value.item() if isinstance(value, torch.Tensor) else value
    if not 1e-150 < abs(number := check_number(name, number, minimum, inclusive=False)) < 1e150:
        raise ValueError(f"{name} must be between 1e-150 and 1e150 in size, got {value}")
    return number


class HSIC(_MeanOverBatches):
    """The Hilbert-Schmidt independence criterion of two sets of embeddings, as a float.

    It takes ``(x, y)`` with a row for each sample. Their other dimensions may differ. Each batch gives the
    unbiased estimate of Song et al. (2012) with Gaussian kernels, or 0 where that is negative. The result is
    the mean over the batches.

    >>> x = torch.tensor([[0.0], [0.0], [99.0], [99.0]])
    >>> metric = HSIC(sigma_x=1, sigma_y=1)
    >>> metric.update((x, x))
    >>> round(metric.compute(), 12)
    0.666666666667

    So the result depends on how the samples are batched. It has the same bits over the same batches, which
    `eval_loader` gives at any world size. The last bits depend on the processor and on torch's BLAS.

    A slice of `BySlice` gets its part of each batch. `Weighted` and `Bootstrap` refuse this metric.

    Args:
        sigma_x: The kernel's bandwidth for ``x``. If it is negative, the bandwidth's square is the median of
            the squared distances in each batch. Where most samples are equal, that median is 0, and the
            result is NaN, with a warning.
        sigma_y: The same for ``y``.
        ignore_invalid_batch: If True, a batch of fewer than 4 samples is left out. If False, it makes
            ``update`` raise.
    """

    sigma_x = Setting(lambda name, value: _as_bandwidth(name, value, -math.inf))
    sigma_y = Setting(lambda name, value: _as_bandwidth(name, value, -math.inf))
    ignore_invalid_batch = Setting(lambda _, value: bool(value))
    _fewest_samples = 4

    def __init__(
        self,
        sigma_x: float = -1,
        sigma_y: float = -1,
        ignore_invalid_batch: bool = True,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self.sigma_x, self.sigma_y, self.ignore_invalid_batch = sigma_x, sigma_y, ignore_invalid_batch
        super().__init__(output_transform, device, skip_unrolling, group=group)

    @property
    def inputs(self) -> Inputs:  # pyright: ignore[reportIncompatibleVariableOverride]
        fewest = 1 if self.ignore_invalid_batch else self._fewest_samples
        return _WholeBatches(fewest_samples=fewest, takes_extras=True)

    def formula(self, total: Totals) -> Any:
        return total.estimates / total.batches

    def _terms_of(self, xs: torch.Tensor, ys: torch.Tensor) -> Terms:
        of_xs = map(partial(_kernel_of, sigma=self.sigma_x), xs, _origins(xs))
        of_ys = map(partial(_kernel_of, sigma=self.sigma_y), ys, _origins(ys))
        estimates = torch.stack([*map(self._estimate, of_xs, of_ys)]).clamp_(min=0)
        what = "batches that are not finite, or whose median distance is 0 (then give sigma_x or sigma_y)"
        return {"estimates": Sum(estimates), "nan": NaNs(estimates.isnan(), what)}

    @staticmethod
    def _estimate(of_x: torch.Tensor, of_y: torch.Tensor) -> torch.Tensor:
        n = len(of_x)
        x_sums, y_sums = of_x.sum(1), of_y.sum(1)
        total = of_x.mul_(of_y).sum()
        total.add_(x_sums.sum() * y_sums.sum(), alpha=1 / ((n - 1) * (n - 2)))
        total.sub_(x_sums.mul_(y_sums).sum(), alpha=2 / (n - 2))
        return total.mul_(1 / (n * (n - 3)))


class MaximumMeanDiscrepancy(_MeanOverBatches):
    """The maximum mean discrepancy (MMD) between two sets of embeddings, as a float.

    It takes ``(x, y)`` of one shape (N, D, ...). Each batch gives the unbiased estimate of the squared
    discrepancy of Gretton et al. (2012), with a Gaussian kernel. The result is the root of the mean over the
    batches, and a mean below 0 counts as 0. A batch of one sample has no estimate, so it is left out, and
    ``compute`` warns.

    >>> metric = MaximumMeanDiscrepancy()
    >>> metric.update(([[0.0], [0.0]], [[99.0], [99.0]]))
    >>> metric.compute() == math.sqrt(2)
    True

    So the result depends on how the samples are batched. It has the same bits over the same batches, which
    `eval_loader` gives at any world size. The last bits depend on the processor and on torch's BLAS.

    A slice of `BySlice` gets its part of each batch. `Weighted` and `Bootstrap` refuse this metric.

    Args:
        var: The square of the kernel's bandwidth.
    """

    inputs = _WholeBatches(has_one_shape=True, takes_extras=True)
    var = Setting(lambda name, value: _as_bandwidth(name, value, 0))
    _fewest_samples = 2

    def __init__(
        self,
        var: float = 1.0,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self.var = var
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def formula(self, total: Totals) -> Any:
        return square_root(max(total.estimates / total.batches, 0.0))

    def _terms_of(self, xs: torch.Tensor, ys: torch.Tensor) -> Terms:
        n, origins = xs.shape[1], _origins(torch.cat([xs, ys], 1))
        of_x, between, of_y = torch.stack([*map(self._sums_of_kernels, xs, ys, origins)]).T
        estimates = (of_x + of_y) * (1 / (n * (n - 1))) - between * (2 / (n * n))
        return {"estimates": Sum(estimates), "nan": NaNs(estimates.isnan(), "batches that are not finite")}

    def _sums_of_kernels(self, x: torch.Tensor, y: torch.Tensor, origin: torch.Tensor) -> torch.Tensor:
        """Of x with x, x with y, and y with y."""
        sets = torch.stack([x, x, y, y]).double().sub_(origin)
        products = torch.bmm(sets[:3], sets[1:].mT)
        diagonals = products[::2].diagonal(0, 1, 2)
        squares = diagonals.repeat_interleave(2, 0, output_size=4)
        _to_squared_distances(products, squares[:3], squares[1:]).mul_(-0.5 / self.var).exp_()
        # No sample is paired with itself.
        diagonals.zero_()
        return products.sum((1, 2))

    def _terms_of_small(self, batches: int) -> Terms:
        what = "batches of one sample, which it leaves out (take another batch size)"
        return {
            "count": Count(0),
            "single": Suspect(torch.ones(batches, dtype=torch.bool, device="cpu"), what),
        }


def _origins(batches: torch.Tensor) -> torch.Tensor:
    """For each batch, the point nearest to 0 in the box around its samples.

    Distances come from squared lengths, whose digits cancel. Measuring from there takes a common offset off
    the samples, and makes none of them longer, as measuring from an outlier or a mean would.
    """
    batches = batches if batches.is_floating_point() else batches.double()
    return (batches.amin(1).clamp_(min=0) + batches.amax(1).clamp_(max=0)).double()


def _to_squared_distances(
    products: torch.Tensor, of_rows: torch.Tensor, of_columns: torch.Tensor
) -> torch.Tensor:
    """In place, from the squared lengths."""
    torch.add(of_columns.unsqueeze(-2), products, alpha=-2, out=products)
    return products.add_(of_rows.unsqueeze(-1)).clamp_(min=0)


def _kernel_of(rows: torch.Tensor, origin: torch.Tensor, sigma: float) -> torch.Tensor:
    """With zeros on its diagonal."""
    rows = rows.to(torch.float64, copy=True, memory_format=torch.contiguous_format).sub_(origin)
    products = rows @ rows.T
    lengths = products.diagonal().clone()
    squares = _to_squared_distances(products, lengths, lengths)
    if sigma > 0:
        factor = -0.5 / (sigma * sigma)
    else:
        # torch's median is the lower of the two in the middle.
        twice_median = squares.median() - squares.neg().median()
        factor = torch.where(twice_median > _NOISE * squares.max(), -twice_median.reciprocal(), math.nan)
    return squares.mul_(factor).exp_().fill_diagonal_(0)
