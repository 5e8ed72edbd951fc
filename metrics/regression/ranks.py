"""Rank correlations. They keep their samples, and take O(n log n) time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...common.arguments import check_choice, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import PairBatch
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import COMPUTE_FN
from ..exact import Exact, divide
from ..statistics import Samples, Sum
from .inputs import Scalars
from .moments import correlation
from .sorting import inversions, order_and_ties


class _RankCorrelation(Metric):
    inputs = Scalars()
    _unfit_for = ("Weighted",)
    terms_are_per_sample = True
    compute_fn = COMPUTE_FN

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = True,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        return {"samples": Samples(batch.y_pred, batch.y, ordered=False)}


class SpearmanRankCorrelation(_RankCorrelation):
    """Spearman's rank correlation of the predictions and the targets, as a float.

    It is Pearson's correlation of the values' ranks in sorted order, where ties share their mean rank. It is
    NaN if one side is constant.

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). It keeps all samples. `Weighted` refuses this
    metric.

    >>> metric = SpearmanRankCorrelation()
    >>> metric.update(([1.0, 2.0, 3.0, 400.0], [1.0, 3.0, 2.0, 4.0]))
    >>> metric.compute()
    0.8

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
    """

    def formula(self, total: Totals) -> Any:
        a, b = map(_centred_ranks, total.samples)
        return correlation(_dot(a, b), _dot(a, a) * _dot(b, b))


class KendallRankCorrelation(_RankCorrelation):
    """Kendall's rank correlation, tau, of the predictions and the targets, as a float.

    ::

        tau-b = (C - D) / sqrt(P Q)
        tau-c = 2 m (C - D) / (n² (m - 1))

    C and D count the concordant and the discordant pairs of the n samples. P and Q count the pairs that
    differ in ``y_pred`` and in ``y``, and m is the smaller of the two sides' numbers of distinct values. The
    result is NaN if one side is constant.

    It takes ``(y_pred, y)``, each of shape (N,) or (N, 1). It keeps all samples, and takes O(n log n) time.
    `Weighted` refuses this metric.

    >>> metric = KendallRankCorrelation()
    >>> metric.update(([1.0, 2.0, 3.0, 4.0, 5.0], [1.0, 3.0, 2.0, 4.0, 5.0]))
    >>> metric.compute()
    0.8

    Args:
        variant: "b" or "c".
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
    """

    def __init__(
        self,
        variant: str = "b",
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = True,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        check_choice("variant", variant, ("b", "c"))
        self._variant = variant
        super().__init__(output_transform, check_compute_fn, device, skip_unrolling, group=group)

    def formula(self, total: Totals) -> Any:
        (order_a, ties_a), (order_b, ties_b) = (order_and_ties(each.numpy()) for each in total.samples)
        # Once the samples are sorted by a and then by b, each inversion of b is a discordant pair.
        b, ties_both = _spread(np.arange(len(ties_b)), order_b, ties_b)[order_a], ties_a
        if len(ties_a) < len(b):
            a = np.repeat(np.arange(len(ties_a)) * len(ties_b), ties_a)
            cells, ties_both = np.unique(a + b, return_counts=True)
            b = np.repeat(cells, ties_both) - a
        discordant = inversions(b)
        differ_a, differ_b, differ_any = map(_pairs_that_differ, (ties_a, ties_b, ties_both))
        surplus = differ_a + differ_b - differ_any - 2 * discordant
        if self._variant == "b":
            return correlation(surplus, differ_a * differ_b)
        levels = min(len(ties_a), len(ties_b))
        return divide(2 * levels * surplus, total.count**2 * (levels - 1))


def _spread(levels: np.ndarray, order: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """From a number for each distinct value to one for each sample."""
    spread = np.empty(len(order), np.int64)
    spread[order] = levels if len(levels) == len(order) else np.repeat(levels, ties)
    return spread


def _centred_ranks(values: torch.Tensor) -> np.ndarray:
    """Twice each rank's distance from the mean rank, which is a whole number even with ties."""
    order, ties = order_and_ties(values.numpy())
    return _spread(2 * ties.cumsum() - ties - len(values), order, ties)


def _dot(a: np.ndarray, b: np.ndarray) -> Exact:
    """Of centred ranks, which are smaller than their number."""
    return int(a @ b) if len(a) ** 3 < 2**63 else Sum(torch.from_numpy(a * b).double()).total()


def _pairs_that_differ(ties: np.ndarray) -> int:
    return (int(ties.sum()) ** 2 - int(ties @ ties)) // 2
