"""Entropies and divergences, in nats, of logits of shape (N, classes, ...)."""

import math
from typing import Any

from ..core.metric import Metric, Terms, Totals
from ..statistics import Sum
from .logits import LogitBatch, LogitPairs, Logits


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
        return {"entropies": batch.sum_of_entropies}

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

    def terms(self, batch: LogitBatch) -> Terms:
        return {"entropies": batch.sum_of_entropies, "probabilities": Sum(batch.distributions[0].p)}

    def formula(self, total: Totals) -> Any:
        means = (float(each / total.count) for each in total.probabilities)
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
        predicted, target = batch.distributions
        return {"divergences": Sum(target.expectation(target.log_p - predicted.log_p))}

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
        predicted, target = batch.distributions
        both = predicted.p + target.p
        first, second = (side.expectation((2 * side.p / both).log_()) for side in (predicted, target))
        return {"divergences": Sum((first + second) / 2)}
