"""BLEU: how many of a candidate's n-grams its references have."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from ...common.arguments import check_choice, check_number, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch
from ..core.limits import check_size
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import ReadOnly, Setting, one_of, own_total
from ..general.means import quotients
from ..statistics import Count, Sum
from .inputs import Texts
from .sequences import Tokens, count_ngrams, shared_ngrams

# The precision of order n, from the numbers of n-grams that were matched and that were proposed.
_PRECISIONS: dict[str, Callable[[int, int, int], float]] = {
    "no_smooth": lambda n, matched, proposed: matched / max(proposed, 1),
    "smooth1": lambda n, matched, proposed: (matched or 0.1) / max(proposed, 1),
    "nltk_smooth2": lambda n, matched, proposed: (matched + (n > 1)) / (max(proposed, 1) + (n > 1)),
    "smooth2": lambda n, matched, proposed: (matched + (n > 1)) / (proposed + (n > 1)),
}
_MOST_ORDERS = 1 << 16


class _Smoother(NamedTuple):
    smooth: str


@dataclass(frozen=True)
class _Matches(Texts):
    """Gives (reference length, candidate length), then (matched, proposed) for each order."""

    orders: int

    def counts(self, candidate: Tokens, references: list[Tokens]) -> Sequence[Any]:
        closest = min(map(len, references), key=lambda length: (abs(length - len(candidate)), length))
        counts = [(closest, len(candidate))]
        for n in range(1, self.orders + 1):
            counts.append((shared_ngrams(candidate, references, n), count_ngrams(candidate, n)))
        return counts


class Bleu(Metric):
    """The BLEU score of candidate texts: how many of their n-grams the references have.

    ::

        min(1, exp(1 - r / c)) * exp(mean(log p_n)), over the orders n from 1 to ngram

    p_n is the share of the candidate's n-grams that a reference has, where each counts no more often than it
    occurs there. c is the candidate's length, and r is that of the reference closest to it in length.

    It takes ``(y_pred, y)``: a list of candidates, and a list of references for each. A text is a list of
    hashable tokens, a string of characters, or a tensor or array of ids.

    >>> metric = Bleu(ngram=2, average="micro")
    >>> metric.update((["the cat sat down".split()], [["the cat lay down".split(), "a cat".split()]]))
    >>> round(metric.compute(), 12)
    0.5

    Args:
        ngram: The highest order of n-grams, at most 65,536.
        smooth: How an order without matches is treated.

            - "no_smooth" leaves it, so the score is 0.
            - "smooth1" counts no match as 0.1.
            - "smooth2" adds 1 to the numerator and the denominator of p_n, from order 2 on.
            - "nltk_smooth2" does the same, but first counts a candidate without n-grams as having one, as
              NLTK does.

        average: "macro" is the mean of the sentences' scores, as a float64 tensor. "micro" is the score of
            the whole corpus from its summed counts, as a float. There, as in ignite, a candidate shorter than
            n has no n-grams, where NLTK counts one.

    Attributes:
        weights: The weights of the orders in the mean of log p_n. They are equal unless you set them.
        p_numerators: With "micro", this rank's matched n-grams, with order n at index n.
        p_denominators: With "micro", all n-grams of this rank's candidates, with order n at index n.
        hyp_length_sum: With "micro", this rank's sum of c.
        ref_length_sum: With "micro", this rank's sum of r.
    """

    average = Setting(one_of("macro", "micro"), needs_reset=True)
    terms_are_per_sample = True
    weights = Setting(lambda name, values: [check_number(name, value, 0) for value in values])
    ngrams_order = ReadOnly(lambda self: self._orders)
    smoother = ReadOnly(lambda self: _Smoother(self._smooth))
    p_numerators = own_total(lambda self, own: self._by_order(own)[:, 0])
    p_denominators = own_total(lambda self, own: self._by_order(own)[:, 1])
    ref_length_sum = own_total(lambda self, own: int(self._summed(own)[0, 0]))
    hyp_length_sum = own_total(lambda self, own: int(self._summed(own)[0, 1]))

    def __init__(
        self,
        ngram: int = 4,
        smooth: str = "no_smooth",
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        average: str = "macro",
        *,
        group: GroupLike = None,
    ) -> None:
        check_choice("smooth", smooth, _PRECISIONS)
        self._orders = check_size("ngram", ngram, 1, _MOST_ORDERS, "4 is usual")
        self.inputs = _Matches(self._orders)
        self._smooth, self.average, self.weights = smooth, average, [1 / self._orders] * self._orders
        super().__init__(output_transform, device, skip_unrolling=True, group=group)

    def terms(self, batch: Batch) -> Terms:
        (counts,) = batch.tensors
        if self.average == "micro":
            return {"counts": Count(counts)}
        return {
            "scores": Sum(counts.new_tensor(list(map(self._score, counts.tolist())), dtype=torch.float64))
        }

    def formula(self, total: Totals) -> Any:
        if self.average == "micro":
            return self._score(total.counts.tolist())
        return quotients(total.scores, total.count)

    @property
    def _unfit_for(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        # Smoothing adds to the counts, so the scale of the weights would matter.
        return ("Weighted",) if self.average == "micro" else ()

    def _score(self, counts: list[list[int]]) -> float:
        (reference_length, length), *by_order = counts
        # No smoothing saves a candidate without a single right token.
        if by_order[0][0] == 0:
            return 0.0
        precisions = [_PRECISIONS[self._smooth](n, *pair) for n, pair in enumerate(by_order, 1)]
        if 0 in precisions:
            return 0.0
        brevity = min(1 - reference_length / length, 0)
        return math.exp(brevity + self._weighted_mean(list(map(math.log, precisions))))

    def _weighted_mean(self, logs: list[float]) -> float:
        if len(self.weights) != len(logs):
            raise ValueError(
                f"Bleu needs one of its weights for each of {len(logs)} orders, got {self.weights}"
            )
        # 1 / 3 is rounded, where a division by 3 need not be.
        if set(self.weights) == {1 / len(logs)}:
            return math.fsum(logs) / len(logs)
        return math.fsum(map(operator.mul, self.weights, logs))

    def _summed(self, own: dict[str, Any]) -> torch.Tensor:
        if self.average != "micro":
            raise AttributeError("Only a micro Bleu sums its counts")
        return own.get("counts", torch.zeros(self._orders + 1, 2, device="cpu"))

    def _by_order(self, own: dict[str, Any]) -> torch.Tensor:
        return pad(self._summed(own)[1:].double(), (0, 0, 1, 0))
