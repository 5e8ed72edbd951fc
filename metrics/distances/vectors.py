"""Distances and angles between vectors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...common.arguments import check_number, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import PairBatch, Vectors
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import Setting
from ..exact import sum_each_sample, sum_over_elements
from ..statistics import Sum


class MeanPairwiseDistance(Metric):
    """mean(‖y_pred - y + eps‖), with the p-norm along the last dimension.

    If a sample has several vectors, their distances are added. ``p`` is above 0, and may be inf.

    >>> metric = MeanPairwiseDistance(eps=0)
    >>> metric.update(([[0.0, 0.0], [1.0, 1.0]], [[3.0, 4.0], [1.0, 2.0]]))
    >>> metric.compute()
    3.0
    """

    inputs = Vectors(takes_extras=True)
    terms_are_per_sample = True

    def __init__(
        self,
        p: float = 2,
        eps: float = 1e-6,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self._p, self._eps = check_number("p", p, 0, inclusive=False), check_number("eps", eps, 0)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        return {"distances": Sum(_norms((self._eps - batch.error).flatten(0, -2), self._p))}

    def formula(self, total: Totals) -> Any:
        return total.distances / total.count


class CosineSimilarity(Metric):
    """mean(y_pred · y / (max(‖y_pred‖, eps) max(‖y‖, eps))), with each sample flattened.

    >>> metric = CosineSimilarity()
    >>> metric.update(([[3.0, 4.0], [1.0, 0.0]], [[6.0, 8.0], [0.0, 2.0]]))
    >>> metric.compute()
    0.5
    """

    inputs = Vectors(takes_extras=True)
    terms_are_per_sample = True
    eps = Setting(partial(check_number, minimum=0))

    def __init__(
        self,
        eps: float = 1e-8,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self.eps = eps
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        a, b = (_norms(side, 2).clamp_(min=self.eps) for side in batch.tensors)
        cosines = sum_over_elements(torch.Tensor.mul_, *batch.tensors) / (a * b)
        # Rounding can leave the cosine of parallel vectors just beyond 1.
        return {"cosines": Sum(cosines.clamp_(-1, 1))}

    def formula(self, total: Totals) -> Any:
        return total.cosines / total.count


def _norms(rows: torch.Tensor, p: float) -> torch.Tensor:
    """The last bits of torch's own norm and pow depend on a row's place in the batch."""
    if p == 1:
        return sum_over_elements(torch.abs_, rows)
    if p == 2:
        return sum_over_elements(lambda x: x.mul_(x), rows).sqrt_()
    sizes = rows.abs()
    largest = sizes.amax(1)
    if p == math.inf:
        return largest
    # Scaled to at most 1, no power overflows. The ratios 0 / 0 and inf / inf stand for 1.
    ratios = (sizes / largest[:, None]).nan_to_num_(1.0)
    return largest * (sum_each_sample(ratios.log_().mul_(p).exp_()).log() / p).exp_()
