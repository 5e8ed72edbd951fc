"""How well the best-scored items match the relevant ones. Of equal scores, the first comes first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import torch

from ...common.arguments import check_int, check_number, identity
from ...distributed.discovery import GroupLike
from ..classification.scores import best_among, best_few, comparable, order_of_best, place_of
from ..core.errors import also_value_error
from ..core.inputs import Inputs, PairBatch, shapes_of
from ..core.limits import cells_that_fit, check_size
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import Setting, one_of
from ..row_sums import in_pieces
from ..statistics import Count, Invalid, Sum
from ..statistics.masks import any_in_rows, mask_of
from .cutoffs import sums_up_to


@dataclass(frozen=True)
class _Rankings(Inputs):
    """Scores and relevances, both of shape (users, items)."""

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        if y_pred.shape != y.shape or y.ndim != 2 or not y.shape[1]:
            raise ValueError(
                f"y_pred and y must both have the shape (users, items), got {shapes_of(*tensors)}"
            )
        return ""

    def read(self, *tensors: torch.Tensor) -> PairBatch:
        return PairBatch(*map(comparable, tensors))


def _sorted_cutoffs(name: str, top_k: Sequence[int] | int) -> list[int]:
    cutoffs = top_k if isinstance(top_k, list | tuple | range) else [top_k]
    if not cutoffs:
        raise ValueError(f"{name} must have at least one value, got {top_k!r}")
    check_size(f"The length of {name}", len(cutoffs), 1, cells_that_fit(512), "List only the k that you need")
    with also_value_error():
        return sorted(check_int(name, k, 1) for k in cutoffs)


class _AtCutoffs(Metric):
    inputs = _Rankings()
    terms_are_per_sample = True
    top_k: Setting[list[int]] = Setting(_sorted_cutoffs, needs_reset=True)
    ignore_zero_hits = Setting(lambda _, value: bool(value))


class HitRate(_AtCutoffs):
    """The hit rate at k: the share of the users who have a relevant item among their k highest scores.

    It takes scores and relevances of shape (users, items). An item is relevant if its relevance is above 0.
    Of equal scores, the first one ranks higher. The result is a list of floats, by rising k.

    >>> metric = HitRate(top_k=[1, 2])
    >>> metric.update(([[3, 2, 1], [3, 2, 1]], [[1, 0, 0], [0, 1, 0]]))
    >>> metric.compute()
    [0.5, 1.0]

    Args:
        top_k: One k, or a list of them.
        ignore_zero_hits: Leaves out users who have no relevant item. Otherwise they count as misses.
    """

    def __init__(
        self,
        top_k: Sequence[int] | int = 1,
        ignore_zero_hits: bool = True,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self.top_k, self.ignore_zero_hits = top_k, ignore_zero_hits
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        scores, y = batch.tensors
        items = scores.shape[1]
        place = in_pieces(_place_of_first_hit, [scores, y], items)
        cutoffs = torch.tensor([min(k, items) for k in self.top_k], device="cpu")
        hits = mask_of(lambda place, k: place < k, place[:, None], cutoffs.to(y.device, non_blocking=True))
        return {"count": Count(place < items if self.ignore_zero_hits else len(scores)), "hits": Count(hits)}

    def formula(self, total: Totals) -> Any:
        return [Fraction(hits, total.count) for hits in total.hits.tolist()]


def _place_of_first_hit(scores: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """For a user with no relevant item it is the number of items."""
    scores = scores.double() if scores.dtype == torch.int64 else scores
    first = best_among(scores, mask_of(lambda y: y > 0, y))
    return place_of(first, scores)[1].masked_fill_(first < 0, scores.shape[1])


class NDCG(_AtCutoffs):
    """The normalized discounted cumulative gain at k: the mean over users of DCG / ideal DCG.

    ::

        DCG = Σ gainᵢ / log₂(i + 1), over the places i from 1 to k

    It takes scores and relevances of shape (users, items). Of equal scores, the first one ranks higher. The
    result is a list of floats, by rising k. It uses ``expm1`` and ``log2``, so its last bits can differ
    between kinds of device.

    >>> metric = NDCG(top_k=[1, 3])
    >>> metric.update(([[3, 2, 1]], [[0, 0, 1]]))
    >>> metric.compute()
    [0.0, 0.5]

    Args:
        top_k: One k, or a list of them.
        ignore_zero_hits: Leaves out users who have no relevant item. Otherwise they count as 0.
        relevance_threshold: Items of a lower relevance are not relevant, and have no gain.
        gain_function: The gain of a relevance r is 2ʳ - 1 ("exp_rank") or r ("linear_rank").
    """

    relevance_threshold = Setting(partial(check_number, minimum=-math.inf))
    gain_function = Setting(one_of("exp_rank", "linear_rank"))

    def __init__(
        self,
        top_k: Sequence[int] | int,
        ignore_zero_hits: bool = True,
        relevance_threshold: float = 1.0,
        gain_function: str = "exp_rank",
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self.top_k, self.ignore_zero_hits = top_k, ignore_zero_hits
        self.relevance_threshold, self.gain_function = relevance_threshold, gain_function
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        scores, y = batch.tensors
        ranked = in_pieces(self._ranked, [scores, y], scores.shape[1])
        depth = ranked.shape[1] // 2
        shares = in_pieces(self._shares, [ranked[:, :-1]], depth, copies=4)
        return {
            "count": Count(ranked[:, -1] > 0 if self.ignore_zero_hits else len(scores)),
            "shares": Sum(shares[:, :-1]),
            "overflow": Invalid(shares[:, -1].isinf(), "relevances of infinite gain", ranked[:, depth]),
        }

    def formula(self, total: Totals) -> Any:
        return [shares / total.count for shares in total.shares]

    def _ranked(self, scores: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """The relevances at the best scores, then the best relevances, and last whether any is relevant."""
        # Compared in y's own dtype, a float32 relevance of 0.7 reaches a threshold of 0.7.
        is_relevant, depth = y >= self.relevance_threshold, min(self.top_k[-1], y.shape[1])
        relevance = (y.double() if y.dtype == torch.int64 else y).where(is_relevant, 0)
        found, ideal = relevance.gather(1, order_of_best(scores, depth)), best_few(relevance, depth)
        return torch.cat([found, ideal, any_in_rows(is_relevant)[:, None].to(found.dtype)], 1)

    def _shares(self, ranked: torch.Tensor) -> torch.Tensor:
        """A column for each k, and last the largest ideal DCG."""
        dcg, ideal = (
            self._dcg(ranked.double().reshape(2 * len(ranked), -1)).reshape(len(ranked), 2, -1).unbind(1)
        )
        return torch.cat([(dcg / ideal).where(ideal > 0, 0.0), ideal[:, -1:]], 1)

    def _dcg(self, relevance: torch.Tensor) -> torch.Tensor:
        """A column for each k, from the relevances in their ranked order."""
        # torch's pow and exp2 round differently at the end of a batch.
        gains = (relevance * math.log(2)).expm1() if self.gain_function == "exp_rank" else relevance
        places = torch.arange(2, gains.shape[1] + 2, dtype=torch.float64, device=gains.device)
        return sums_up_to(gains / places.log2(), self.top_k)
