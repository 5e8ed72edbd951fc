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
from ..exact import divide
from ..statistics import Samples, Sum
from .inputs import Scalars
from .moments import correlation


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
        return {"samples": Samples(batch.y_pred, batch.y)}


class SpearmanRankCorrelation(_RankCorrelation):
    """cov(R(y_pred), R(y)) / (std(R(y_pred)) std(R(y))), where R gives ranks, and ties share their mean.

    It is NaN if one side is constant. ``check_compute_fn`` is taken for ignite's sake, and does nothing.

    >>> metric = SpearmanRankCorrelation()
    >>> metric.update(([1.0, 2.0, 3.0, 400.0], [1.0, 3.0, 2.0, 4.0]))
    >>> metric.compute()
    0.8
    """

    def formula(self, total: Totals) -> Any:
        a, b = map(_centred_ranks, total.samples)
        return correlation(Sum(a * b).total(), Sum(a * a).total() * Sum(b * b).total())


class KendallRankCorrelation(_RankCorrelation):
    """Kendall's tau, from the numbers of concordant pairs C and of discordant pairs D.

    Variant "b" is (C - D) / sqrt(P Q), where P and Q count the pairs that differ in y_pred and in y.
    Variant "c" is 2 m (C - D) / (n² (m - 1)), where m is the smaller number of distinct values.

    It is NaN if one side is constant. ``check_compute_fn`` is taken for ignite's sake, and does nothing.

    >>> metric = KendallRankCorrelation()
    >>> metric.update(([1.0, 2.0, 3.0, 4.0, 5.0], [1.0, 3.0, 2.0, 4.0, 5.0]))
    >>> metric.compute()
    0.8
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
        (a, ties_a), (b, ties_b) = map(_levels, total.samples)
        cells, ties_both = np.unique(a * len(ties_b) + b, return_counts=True)
        # Once the samples are sorted by a and then by b, each inversion of b is a discordant pair.
        discordant = _inversions(np.repeat(cells % len(ties_b), ties_both))
        differ_a, differ_b, differ_any = map(_pairs_that_differ, (ties_a, ties_b, ties_both))
        surplus = differ_a + differ_b - differ_any - 2 * discordant
        if self._variant == "b":
            return correlation(surplus, differ_a * differ_b)
        levels = min(len(ties_a), len(ties_b))
        return divide(2 * levels * surplus, total.count**2 * (levels - 1))


def _levels(values: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each value's place among the distinct values, and how many values each place has."""
    _, places, ties = np.unique(values.numpy(), return_inverse=True, return_counts=True)
    return places, ties


def _centred_ranks(values: torch.Tensor) -> torch.Tensor:
    """Twice each rank's distance from the mean rank, which is a whole number even with ties."""
    places, ties = _levels(values)
    return torch.from_numpy((2 * ties.cumsum() - ties - len(values))[places]).double()


def _pairs_that_differ(ties: np.ndarray) -> int:
    return (int(ties.sum()) ** 2 - int(ties @ ties)) // 2


def _inversions(places: np.ndarray) -> int:
    """Counts the pairs in which the larger number comes first, in one linear pass for each bit.

    A pair is counted at the highest bit in which its numbers differ. Partitioning by each bit in turn
    keeps numbers that agree in all higher bits next to each other, and in their first order.
    """
    inversions = 0
    for bit in reversed(range(int(places.max()).bit_length())):
        is_set = (places >> bit & 1).astype(bool)
        set_before = is_set.cumsum() - is_set
        starts_run = np.diff(places >> bit + 1, prepend=-1) != 0
        set_before -= np.maximum.accumulate(set_before * starts_run)
        inversions += int(set_before[~is_set].sum())
        places = np.concatenate([places[~is_set], places[is_set]])
    return inversions
