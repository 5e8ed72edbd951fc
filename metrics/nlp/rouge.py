"""ROUGE: how much of its references a candidate has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...common.arguments import check_choice, check_int, check_number, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch
from ..core.metric import Device, Metric, Terms, Totals
from ..statistics import Sum
from .inputs import Texts
from .sequences import Tokens, count_ngrams, longest_common_subsequence, shared_ngrams


@dataclass(frozen=True)
class _Overlaps(Texts):
    """Gives for each variant how much is in both texts, in the candidate, and in the reference."""

    variants: tuple[str | int, ...]
    multiref: str

    def counts(self, candidate: Tokens, references: list[Tokens]) -> Sequence[Any]:
        if len(references) == 1:
            return [_overlap(variant, candidate, references[0]) for variant in self.variants]
        return [
            self._as_one([_overlap(variant, candidate, reference) for reference in references])
            for variant in self.variants
        ]

    def _as_one(self, overlaps: list[tuple[int, int, int]]) -> Sequence[int]:
        if self.multiref == "best":
            return max(overlaps, key=lambda overlap: overlap[0] / max(overlap[2], 1))
        return list(map(sum, zip(*overlaps, strict=True)))


def _overlap(variant: str | int, candidate: Tokens, reference: Tokens) -> tuple[int, int, int]:
    if isinstance(variant, str):
        return longest_common_subsequence(candidate, reference), len(candidate), len(reference)
    shared = shared_ngrams(candidate, [reference], variant)
    return shared, count_ngrams(candidate, variant), count_ngrams(reference, variant)


class Rouge(Metric):
    """The ROUGE scores of candidate texts: how much they have in common with their references.

    ::

        P = m / c,  R = m / r,  F = m / (alpha * c + (1 - alpha) * r)

    c and r are the sizes of the candidate and the reference, and m is how much they have in common. If that
    is nothing, all three scores are 0.

    It takes the inputs of `Bleu`. The result is a dict with the means over the samples, under the keys
    "Rouge-1-P", "Rouge-1-R", "Rouge-1-F" and so on for each variant.

    >>> metric = Rouge(variants=[2, "L"])
    >>> metric.update((["a b c".split()], [["a b d c e".split()]]))
    >>> result = metric.compute()
    >>> result["Rouge-2-P"], result["Rouge-2-R"], result["Rouge-L-R"]
    (0.5, 0.25, 0.6)

    Args:
        variants: A list in which each entry is an n as for `RougeN`, or "L" as for `RougeL`. By default it
            has 1, 2, 4 and "L".
        multiref: "average" sums m, c and r over a sample's references. "best" takes the first reference with
            the highest R.
        alpha: From 0, where F is the recall R, to 1, where F is the precision P. 0.5 gives the F1 score.
    """

    terms_are_per_sample = True

    def __init__(
        self,
        variants: Sequence[str | int] | None = None,
        multiref: str = "average",
        alpha: float = 0,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        check_choice("multiref", multiref, ("average", "best"))
        self._alpha = check_number("alpha", alpha, minimum=0)
        if self._alpha > 1:
            raise ValueError(f"alpha must be at most 1, got {alpha}")
        self._variants = tuple(map(_checked_variant, variants or (1, 2, 4, "L")))
        self.inputs = _Overlaps(self._variants, multiref)
        super().__init__(output_transform, device, skip_unrolling=True, group=group)

    def terms(self, batch: Batch) -> Terms:
        (counts,) = batch.tensors
        scores = [[self._scores(*overlap) for overlap in sample] for sample in counts.tolist()]
        return {"scores": Sum(counts.new_tensor(scores, dtype=torch.float64))}

    def formula(self, total: Totals) -> Any:
        return {
            f"Rouge-{variant}-{letter}": score / total.count
            for variant, scores in zip(self._variants, total.scores, strict=True)
            for letter, score in zip("PRF", scores, strict=True)
        }

    def _scores(self, common: int, candidate: int, reference: int) -> tuple[float, float, float]:
        """P, R and F. Each is one division of integers, and so is rounded once."""
        if not common:
            return 0.0, 0.0, 0.0
        share, whole = self._alpha.as_integer_ratio()
        weighted = share * candidate + (whole - share) * reference
        return common / candidate, common / reference, whole * common / weighted


class RougeN(Rouge):
    """ROUGE-N: the `Rouge` scores of the n-grams that a candidate shares with its references.

    The result is a dict with the precision, the recall and their F score.

    >>> metric = RougeN(ngram=1, alpha=0.5)
    >>> metric.update((["a b".split()], [["a c b d e f".split()]]))
    >>> metric.compute()
    {'Rouge-1-P': 1.0, 'Rouge-1-R': 0.333..., 'Rouge-1-F': 0.5}

    Args:
        ngram: The n of the n-grams.
        multiref: As in `Rouge`.
        alpha: As in `Rouge`.
    """

    def __init__(
        self,
        ngram: int = 4,
        multiref: str = "average",
        alpha: float = 0,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        variants = [check_int("ngram", ngram, minimum=1)]
        super().__init__(variants, multiref, alpha, output_transform, device, group=group)


class RougeL(Rouge):
    """ROUGE-L: the `Rouge` scores of the longest common subsequence of a candidate and its references.

    The result is a dict with the precision, the recall and their F score.

    >>> metric = RougeL()
    >>> metric.update((["b a c d".split()], [["a b".split()]]))
    >>> metric.compute()
    {'Rouge-L-P': 0.25, 'Rouge-L-R': 0.5, 'Rouge-L-F': 0.5}

    Args:
        multiref: As in `Rouge`.
        alpha: As in `Rouge`.
    """

    def __init__(
        self,
        multiref: str = "average",
        alpha: float = 0,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        super().__init__(["L"], multiref, alpha, output_transform, device, group=group)


def _checked_variant(variant: Any) -> str | int:
    if variant == "L":
        return variant
    if type(variant) is not int or variant < 1:
        raise ValueError(f"Each variant must be 'L' or an integer of at least 1, got {variant!r}")
    return variant
