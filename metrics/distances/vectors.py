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
from ..kernels.terms import absolute_gap, squared_gap, squares_and_product
from ..row_sums import divided, in_pieces, sum_each_sample


class MeanPairwiseDistance(Metric):
    """The mean distance between each predicted vector and its target, as a float.

    ::

        Σ ‖y_pred - y + eps‖ / N

    It takes ``(y_pred, y)`` of shape (N, ..., D), and the norm is along the last dimension. If a sample has
    several vectors, their distances are added.

    >>> metric = MeanPairwiseDistance(eps=0)
    >>> metric.update(([[0.0, 0.0], [1.0, 1.0]], [[3.0, 4.0], [1.0, 2.0]]))
    >>> metric.compute()
    3.0

    Args:
        p: The order of the norm, such as 2 for the Euclidean distance. It must be above 0, and may be inf.
        eps: Is added to each difference, as in ``torch.nn.functional.pairwise_distance``.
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
        length, eps = batch.tensors[0].shape[-1], float(self._eps)
        if self._p == 1:
            distances = batch._sums_of(absolute_gap, eps, length=length)
        elif self._p == 2:
            distances = batch._sums_of(squared_gap, eps, length=length).sqrt_()
        else:
            vectors = [side.flatten(0, -2) for side in batch.tensors]
            distances = in_pieces(partial(_norms_of_gaps, self._p, eps), vectors, length, copies=2)
        return {"distances": batch._total_of(distances)}

    def formula(self, total: Totals) -> Any:
        return total.distances / total.count


class CosineSimilarity(Metric):
    """The mean cosine of the angle between each prediction and its target, as a float.

    ::

        mean(y_pred · y / (max(‖y_pred‖, eps) max(‖y‖, eps)))

    It takes ``(y_pred, y)`` of shape (N, D, ...), and flattens each sample into one vector.

    >>> metric = CosineSimilarity()
    >>> metric.update(([[3.0, 4.0], [1.0, 0.0]], [[6.0, 8.0], [0.0, 2.0]]))
    >>> metric.compute()
    0.5

    Args:
        eps: The least length that a vector counts as having, which avoids a division by 0.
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
        a, b, products = batch._sums_of(squares_and_product).unbind()
        cosines = products.div_(a.sqrt_().clamp_(min=self.eps).mul_(b.sqrt_().clamp_(min=self.eps)))
        # Rounding can leave the cosine of parallel vectors just beyond 1.
        return {"cosines": batch._total_of(cosines.clamp_(-1, 1))}

    def formula(self, total: Totals) -> Any:
        return total.cosines / total.count


def _norms_of_gaps(p: float, eps: float, y_pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The last bits of torch's own norm and pow depend on a row's place in the batch."""
    sizes = absolute_gap(y_pred.double(), y.to(torch.float64, copy=True), eps)
    largest = sizes.amax(1)
    if p == math.inf:
        return largest
    # Scaled to at most 1, no power overflows. The ratios 0 / 0 and inf / inf stand for 1.
    ratios = sizes.div_(largest[:, None]).nan_to_num_(1.0)
    return largest * divided(sum_each_sample(ratios.log_().mul_(p).exp_()).log(), p).exp_()
