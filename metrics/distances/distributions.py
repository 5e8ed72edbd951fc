"""Entropies and divergences, in nats, of logits of shape (N, classes, ...)."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..classification.class_dim import read_classes_from
from ..core.metric import Device, Metric, Terms, Totals
from ..general.means import quotients
from ..kernels.terms import expected, expected_log, expected_log_ratio
from ..row_sums import sum_terms
from ..statistics import Sum
from .logits import LogitBatch, LogitPairs, Logits


class _OfLogits(Metric):
    terms_are_per_sample = True

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        metrics_result_mode: str = "both",
        *,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        read_classes_from(class_dim, self)
        super().__init__(output_transform, device, skip_unrolling, metrics_result_mode, group=group)


class Entropy(_OfLogits):
    """The mean entropy of the predicted distributions, in nats, as a float.

    ::

        mean(-Σ q log q), where q = softmax(y_pred)

    It takes logits of shape (N, classes, ...), alone or as ``(y_pred, y)``. The targets are not used. Each
    position is a sample, and a logit of -inf masks its class.

    >>> import torch
    >>> metric = Entropy()
    >>> metric.update(torch.tensor([[0.0, 0.0, -math.inf]]))
    >>> metric.compute() == math.log(2)
    True

    Args:
        class_dim: The dimension of the classes. Give -1 for logits of shape (N, ..., classes). If you leave
            that out, the result is wrong without an error, since no check can tell the two layouts apart.
    """

    inputs = Logits()
    required_output_keys = ("y_pred",)

    def terms(self, batch: LogitBatch) -> Terms:
        return {"entropies": Sum(-batch.softmax.sum_of(expected_log))}

    def formula(self, total: Totals) -> Any:
        return total.entropies / total.count


class MutualInformation(Entropy):
    """The mutual information between the inputs and the predicted classes, in nats, as a float.

    ::

        H(mean(q)) - mean(H(q)), where q = softmax(y_pred) and H is the entropy

    It takes the inputs and the arguments of `Entropy`. All batches must have the same number of classes.

    >>> import torch
    >>> metric = MutualInformation()
    >>> metric.update(torch.tensor([[0.0, -math.inf], [-math.inf, 0.0]]))
    >>> metric.compute() == math.log(2)
    True

    It holds the probabilities of about 2²⁴ logits at a time in float64 (2²⁶ on an accelerator), and at least
    those of one whole sample.
    """

    inputs = Logits(fixed_classes=True)
    _reads_tables = True

    def terms(self, batch: LogitBatch) -> Terms:
        logits = batch.softmax.logits[0]
        p = logits.new_empty(logits.shape, dtype=torch.float64)
        return {"entropies": Sum(-batch.softmax.sum_of(expected_log, p)), "probabilities": Sum(p)}

    def formula(self, total: Totals) -> Any:
        means = quotients(total.probabilities, total.count).tolist()
        entropy_of_mean = -math.fsum(p * math.log(p) for p in means if p)
        return max(entropy_of_mean - super().formula(total), 0.0) + 0.0


class KLDivergence(_OfLogits):
    """The mean Kullback-Leibler divergence between the targets and the predictions, in nats, as a float.

    ::

        mean(Σ p log(p / q)), where p = softmax(y) and q = softmax(y_pred)

    Both sides are logits of one shape (N, classes, ...). Each position is a sample, and a logit of -inf masks
    its class.

    >>> metric = KLDivergence()
    >>> metric.update(([[0.0, 0.0]], [[0.0, -math.inf]]))
    >>> metric.compute() == math.log(2)
    True

    Args:
        class_dim: The dimension of the classes. Give -1 for logits of shape (N, ..., classes). If you leave
            that out, the result is wrong without an error, since no check can tell the two layouts apart.
    """

    inputs = LogitPairs(takes_extras=True)

    def terms(self, batch: LogitBatch) -> Terms:
        return {"divergences": Sum(batch.softmax.sum_of(expected_log_ratio))}

    def formula(self, total: Totals) -> Any:
        return total.divergences / total.count


class JSDivergence(KLDivergence):
    """The mean Jensen-Shannon divergence between the predictions and the targets, in nats, as a float.

    ::

        mean(KL(p ‖ m) + KL(q ‖ m)) / 2, where p = softmax(y), q = softmax(y_pred) and m = (p + q) / 2

    It takes the inputs and the arguments of `KLDivergence`.

    >>> metric = JSDivergence()
    >>> metric.update(([[-math.inf, 0.0]], [[0.0, -math.inf]]))
    >>> metric.compute() == math.log(2)
    True
    """

    def terms(self, batch: LogitBatch) -> Terms:
        return {"divergences": Sum(batch.softmax.over_rows(_jensen_shannon))}


def _jensen_shannon(weights: torch.Tensor, totals: torch.Tensor, *_: Any) -> torch.Tensor:
    p = weights.div_(totals[..., None])
    logs = (2 * p).div_(p[0] + p[1]).log_()
    first, second = sum_terms(expected, p.flatten(0, 1), logs.flatten(0, 1)).view(2, -1)
    return (first + second) / 2
