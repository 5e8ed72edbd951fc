"""The perplexity of a language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...common.arguments import check_int, identity
from ...distributed.discovery import GroupLike
from ..classification.class_dim import ByClass, read_classes_from
from ..classification.softmax import Softmax
from ..core.inputs import Batch
from ..core.metric import Device, Metric, Terms, Totals
from ..exact import exponential
from ..statistics import Count, Invalid, NaNs, Sum


@dataclass(frozen=True)
class _Logits(ByClass):
    """``(N, V, ...)`` and ``(N, ...)``, read as one row for each token."""

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        if not (vocabulary := self.classes_for(y_pred, y)):
            raise self.wrong_shapes(f"have the shapes {self.shape_of_scores('V')} and (N, ...)", y_pred, y)
        if y.is_floating_point():
            raise TypeError(f"y must hold the integer ids of tokens, got {y.dtype}")
        return f"a vocabulary of {vocabulary}"

    def read(self, *tensors: torch.Tensor) -> Batch:
        y_pred, y = tensors
        return Batch(y_pred.movedim(self.class_dim, -1).flatten(0, -2), y.reshape(-1).long())


class Perplexity(Metric):
    """The perplexity of a language model: exp of the mean cross-entropy of its tokens, as a float.

    ::

        exp(mean(-log softmax(y_pred)[y]))

    It takes logits of shape (N, V, ...) for a vocabulary of V, and integer token ids (N, ...). Each token
    counts as a sample, so padding changes nothing. It does not shift the tokens: for a causal model from
    Hugging Face, give ``(logits[:, :-1], labels[:, 1:])`` with ``class_dim=-1``.

    >>> metric = Perplexity()
    >>> metric.update((torch.zeros(1, 8, 3), torch.tensor([[2, 5, -100]])))
    >>> round(metric.compute(), 12), metric.num_samples
    (8.0, 2)

    Args:
        ignore_index: Tokens with this id are left out.
        class_dim: The dimension of the vocabulary. With -1, logits have the shape (N, ..., V), such as
            (batch, tokens, V). That is the faster layout, since it needs no copy.
    """

    inputs = _Logits()
    terms_are_per_sample = True

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        ignore_index: int = -100,
        *,
        class_dim: int = 1,
        group: GroupLike = None,
    ) -> None:
        read_classes_from(class_dim, self)
        self._ignore_index = check_int("ignore_index", ignore_index)
        super().__init__(output_transform, device, group=group)

    def terms(self, batch: Batch) -> Terms:
        logits, y = batch.tensors
        vocabulary, counted = logits.shape[1], y != self._ignore_index
        ids = y.clamp(0, vocabulary - 1)
        log_totals = (softmax := Softmax(logits)).totals().log()
        own = softmax.logits[0].gather(1, ids[:, None])[:, 0] - softmax.largest[0]
        losses = torch.where(counted, log_totals - own, 0.0)
        return {
            "losses": Sum(losses),
            "count": Count(counted),
            "nan": NaNs(losses.isnan(), "tokens whose logits hold NaN or +inf"),
            "unknown": Invalid(counted & (ids != y), f"tokens outside 0 to {vocabulary - 1}", y),
        }

    def formula(self, total: Totals) -> Any:
        return exponential(total.losses / total.count)
