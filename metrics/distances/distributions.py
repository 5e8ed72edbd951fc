"""Entropies and divergences, in nats, of logits of shape (N, classes, ...)."""

import math
from typing import Any

import torch

from ..core.metric import Metric, Terms, Totals
from ..general.means import quotients
from ..kernels.terms import expected, expected_log, expected_log_ratio
from ..row_sums import sum_terms
from ..statistics import Sum
from .logits import LogitBatch, LogitPairs, Logits
from .softmax import Softmax, over_rows


class Entropy(Metric):
    """mean(-sum(p log p)), where p = softmax(y_pred). The targets are not used.

    >>> import torch
    >>> metric = Entropy()
    >>> metric.update(torch.tensor([[0.0, 0.0, -math.inf]]))
    >>> metric.compute() == math.log(2)
    True
    """

    inputs = Logits()
    terms_are_per_sample = True
    required_output_keys = ("y_pred",)

    def terms(self, batch: LogitBatch) -> Terms:
        return {"entropies": Sum(over_rows(_entropies, batch.sides))}

    def formula(self, total: Totals) -> Any:
        return total.entropies / total.count


class MutualInformation(Entropy):
    """H(mean(p)) - mean(H(p)), where p = softmax(y_pred) and H is the entropy. The targets are not used.

    >>> import torch
    >>> metric = MutualInformation()
    >>> metric.update(torch.tensor([[0.0, -math.inf], [-math.inf, 0.0]]))
    >>> metric.compute() == math.log(2)
    True
    """

    inputs = Logits(fixed_classes=True)
    _reads_tables = True

    def terms(self, batch: LogitBatch) -> Terms:
        logits = batch.sides[0].logits
        p = logits.new_empty(logits.shape, dtype=torch.float64)
        return {"entropies": Sum(over_rows(_entropies, batch.sides, p)), "probabilities": Sum(p)}

    def formula(self, total: Totals) -> Any:
        means = quotients(total.probabilities, total.count).tolist()
        entropy_of_mean = -math.fsum(p * math.log(p) for p in means if p)
        return max(entropy_of_mean - super().formula(total), 0.0) + 0.0


class KLDivergence(Metric):
    """mean(sum(p log(p / q))), where p = softmax(y) and q = softmax(y_pred).

    >>> metric = KLDivergence()
    >>> metric.update(([[0.0, 0.0]], [[0.0, -math.inf]]))
    >>> metric.compute() == math.log(2)
    True
    """

    inputs = LogitPairs(takes_extras=True)
    terms_are_per_sample = True

    def terms(self, batch: LogitBatch) -> Terms:
        return {"divergences": Sum(over_rows(_kullback_leibler, batch.sides))}

    def formula(self, total: Totals) -> Any:
        return total.divergences / total.count


class JSDivergence(KLDivergence):
    """mean(KL(p ‖ m) + KL(q ‖ m)) / 2, where p = softmax(y), q = softmax(y_pred) and m = (p + q) / 2.

    >>> metric = JSDivergence()
    >>> metric.update(([[-math.inf, 0.0]], [[0.0, -math.inf]]))
    >>> metric.compute() == math.log(2)
    True
    """

    def terms(self, batch: LogitBatch) -> Terms:
        return {"divergences": Sum(over_rows(_jensen_shannon, batch.sides))}


def _entropies(softmax: Softmax, probabilities: torch.Tensor | None = None) -> torch.Tensor:
    """Also writes the probabilities, if it is given room for them."""
    (weights,), (totals,), (side,) = softmax
    if probabilities is not None:
        torch.div(weights, totals[:, None], out=probabilities)
    return -sum_terms(expected_log, weights, totals, *side, totals.log())


def _kullback_leibler(softmax: Softmax) -> torch.Tensor:
    weights, totals, (predicted, target) = softmax
    logs = totals.log()
    return sum_terms(expected_log_ratio, weights[1], totals[1], *target, logs[1], *predicted, logs[0])


def _jensen_shannon(softmax: Softmax) -> torch.Tensor:
    p = softmax.weights.div_(softmax.totals[..., None])
    logs = (2 * p).div_(p[0] + p[1]).log_()
    first, second = sum_terms(expected, p.flatten(0, 1), logs.flatten(0, 1)).view(2, -1)
    return (first + second) / 2
