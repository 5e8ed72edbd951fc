"""What a falling threshold lets through: from all the scores, or from counts of them in bins."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ...common.arguments import check_number
from ..core.limits import cells_that_fit, check_size
from ..core.metric import Terms, Totals
from ..statistics import Histogram, Samples, Suspect
from ..statistics.masks import mask_of
from ..statistics.weights import in_whole_numbers, weights_of
from .curve_inputs import ScoreBatch

# Its value, its two counts, and what compute makes of them.
_BYTES_PER_THRESHOLD = 64


@dataclass(frozen=True)
class Sweep:
    """How many positives and negatives score at least each threshold. The last lets all through.

    Weighted counts are Python's integers, which are ``scale`` times too large.
    """

    thresholds: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    scale: int = 1

    def rounded(self, counts: np.ndarray) -> np.ndarray:
        return (counts / self.scale).astype(np.float64) if counts.dtype == object else counts


class EveryScore:
    """Keeps all samples. Each distinct score is a threshold."""

    def terms(self, batch: ScoreBatch) -> Terms:
        return {"samples": Samples(batch.scores, batch.is_positive, ordered=False)}

    def sweeps(self, total: Totals) -> Iterable[Sweep]:
        scores, is_positive = total.samples
        sweep = self._sweep
        if (weights := weights_of(total.samples)) is not None:
            sweep = partial(self._weighted_sweep, *in_whole_numbers(weights))
        return map(sweep, scores.numpy().T, is_positive.numpy().T)

    @staticmethod
    def _sweep(scores: np.ndarray, is_positive: np.ndarray) -> Sweep:
        # Which of 0.0 and -0.0 comes first depends on their arrival. Adding 0.0 turns both into 0.0.
        scores, is_positive = _falling(scores + 0.0, is_positive)
        last = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
        passed = is_positive.cumsum(dtype=np.int64)
        if len(last) < len(scores):
            scores, passed = scores[last], passed[last]
        return Sweep(scores, passed, last + 1 - passed)

    @staticmethod
    def _weighted_sweep(
        weights: np.ndarray, scale: int, scores: np.ndarray, is_positive: np.ndarray
    ) -> Sweep:
        order = np.argsort(scores)[::-1]
        scores, weights = scores[order], weights[order]
        last = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
        passed = np.where(is_positive[order], weights, 0).cumsum()[last]
        return Sweep(scores[last] + 0.0, passed, weights.cumsum()[last] - passed, scale)


class Bins:
    """Keeps counts between fixed thresholds, as if each score were rounded down to one of them."""

    def __init__(self, thresholds: Any) -> None:
        self._expects_probabilities = isinstance(thresholds, Integral)
        if self._expects_probabilities:
            count = _check_count("thresholds", thresholds, 2)
            self.edges = np.arange(count) / (count - 1)
        else:
            self.edges = np.array(_rising(thresholds))

    def terms(self, batch: ScoreBatch) -> Terms:
        scores, bins = batch.scores.double().contiguous(), len(self.edges) + 1
        edges = torch.from_numpy(self.edges).to(scores.device, non_blocking=True)
        rows = 2 * torch.arange(scores.shape[1], device=scores.device) + batch.is_positive
        cells = self._edges_reached(scores, edges).add_(rows, alpha=bins)
        terms = {"bins": Histogram(cells, (scores.shape[1], 2, bins))}
        if not self._expects_probabilities:
            return terms
        what = "scores outside 0 to 1, which its thresholds cannot tell apart"
        return terms | {
            "outside": Suspect(mask_of(lambda x: (x < 0) | (x > 1), batch.scores), what, batch.scores)
        }

    def _edges_reached(self, scores: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        if not self._expects_probabilities:
            return torch.bucketize(scores, edges, right=True)
        # Among even edges only the nearest is in doubt, so there is no need to search.
        nearest = scores.clamp(0, 1).mul_(len(edges) - 1).add_(0.5).long()
        return nearest.add_(mask_of(operator.ge, scores, edges.take(nearest)))

    def sweeps(self, total: Totals) -> Iterable[Sweep]:
        thresholds = np.append(self.edges[::-1], -math.inf)
        is_weighted = total.bins.is_floating_point()
        by_class, scale = in_whole_numbers(total.bins.tolist()) if is_weighted else (total.bins.numpy(), 1)
        for bins in by_class:
            # Scores below the lowest threshold need one more, or the curve would stop short.
            length = len(thresholds) if bins[:, 0].any() else len(self.edges)
            negatives, positives = bins[:, ::-1].cumsum(1)[:, :length]
            yield Sweep(thresholds[:length], positives, negatives, scale)


def _falling(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both, by falling score. Sorting values is many times quicker than sorting indices."""
    if scores.dtype == np.float64:
        # The two kinds are sorted apart, and a stable sort then only has to merge them.
        negatives, positives = np.sort(scores.compress(~is_positive)), np.sort(scores.compress(is_positive))
        order = (both := np.concatenate([negatives, positives])).argsort(kind="stable")[::-1]
        return both[order], order >= len(negatives)
    # A float32 leaves room beside it in an int64.
    keys = _as_ordered(scores.view(np.int32)).astype(np.int64)
    keys <<= 1
    keys |= is_positive
    keys.sort()
    return _as_ordered((keys >> 1).astype(np.int32)).view(np.float32)[::-1], (keys & 1)[::-1]


def _as_ordered(bits: np.ndarray) -> np.ndarray:
    """Turns the bits of floats into integers of the same order, and back."""
    return bits ^ ((bits >> 31) & (2**31 - 1))


def _check_count(name: str, count: Any, minimum: int) -> int:
    instead = "Give fewer, or None, which keeps the samples and is exact"
    return check_size(name, count, minimum, cells_that_fit(_BYTES_PER_THRESHOLD), instead)


def _rising(thresholds: Any) -> list[float]:
    values = thresholds.tolist() if isinstance(thresholds, torch.Tensor | np.ndarray) else thresholds
    if not isinstance(values, list | tuple | range):
        raise TypeError(f"thresholds must be an integer or a list of numbers, got {thresholds!r}")
    _check_count("The number of thresholds", len(values), 0)
    edges = [check_number("Each threshold", value, -math.inf, inclusive=False) for value in values]
    if not edges or any(low >= high for low, high in pairwise(edges)):
        raise ValueError(f"thresholds must be one or more numbers in rising order, got {thresholds!r}")
    return edges
