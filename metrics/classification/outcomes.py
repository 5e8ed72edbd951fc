"""Hits, misses and false alarms for each class, and the scores and metrics that are made of them."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from ...common.arguments import check_choice
from ..core import results
from ..core.metric import Metric, Totals
from ..core.metrics_lambda import MetricsLambda
from ..core.partial_results import warn_of_result
from ..statistics.weights import in_whole_numbers
from .ratios import Ratios


@dataclass(frozen=True)
class Outcomes:
    """For each class: how often it was predicted rightly, was predicted at all, and was the target."""

    hits: list[int]
    predicted: list[int]
    actual: list[int]

    @staticmethod
    def of(total: Totals, *, both_classes: bool = True) -> "Outcomes":
        """From `LabelBatch.outcomes`. Without ``both_classes``, binary inputs give class 1 alone."""
        hits, misses, alarms = total.outcomes.tolist()
        if len(hits) == 1 and both_classes:
            # A miss for class 1 is a false alarm for class 0.
            hits = [total.count - hits[0] - misses[0] - alarms[0], *hits]
            misses, alarms = alarms + misses, misses + alarms
        is_whole = isinstance(total.count, int) and not total.outcomes.is_floating_point()
        return _in_any_unit([hits, _added(hits, alarms), _added(hits, misses)], is_whole)

    @staticmethod
    def of_confusion(matrix: torch.Tensor) -> "Outcomes":
        counts = [each.tolist() for each in (matrix.diagonal(), matrix.sum(0), matrix.sum(1))]
        return _in_any_unit(counts, not matrix.is_floating_point())

    def without(self, index: int | None) -> "Outcomes":
        if index is None:
            return self
        return Outcomes(*(each[:index] + each[index + 1 :] for each in vars(self).values()))

    def precision(self) -> Ratios:
        return Ratios(self.hits, self.predicted)

    def recall(self) -> Ratios:
        return Ratios(self.hits, self.actual)

    def jaccard(self) -> Ratios:
        unions = [p + a - hits for hits, p, a in zip(self.hits, self.predicted, self.actual, strict=True)]
        return Ratios(self.hits, unions)

    def fbeta(self, beta: float) -> Ratios:
        top, bottom = (Fraction(beta) ** 2).as_integer_ratio()
        return Ratios(
            [(top + bottom) * hits for hits in self.hits],
            [top * a + bottom * p for p, a in zip(self.predicted, self.actual, strict=True)],
        )

    def averaged(self, scores: Ratios, average: bool | str | None, ignore_absent: bool = False) -> Any:
        """A float for an average, and otherwise a tensor, which has no dimensions if it has one score."""
        if not average:
            return scores.tensor().squeeze(0)
        if average == "micro":
            return scores.pooled()
        return scores.mean(self.actual) if average == "weighted" else self.mean(scores, ignore_absent)

    def mean(self, scores: Ratios, ignore_absent: bool) -> float:
        """A class is absent if it was neither predicted nor the target."""
        if not ignore_absent:
            return scores.mean()
        if not any(is_present := [each > 0 for each in _added(self.predicted, self.actual)]):
            warn_of_result("Every class is absent, so their mean with ignore_absent=True is NaN")
            return math.nan
        return scores.mean(is_present)


def check_ignore_absent(ignore_absent: bool, average: bool | str | None = True) -> bool:
    check_choice("ignore_absent", ignore_absent, (True, False))
    if ignore_absent and (not average or average == "samples"):
        raise ValueError(
            f"ignore_absent is for a mean over classes, which average={average!r} is not. Give average=True."
        )
    return ignore_absent


def _in_any_unit(counts: list[list[Any]], is_whole: bool) -> Outcomes:
    """Only their ratios matter, so weighted counts are scaled until they are whole."""
    return Outcomes(*(counts if is_whole else in_whole_numbers(counts)[0].tolist()))


def _added(first: list[int], second: list[int]) -> list[int]:
    return [a + b for a, b in zip(first, second, strict=True)]


class FromCounts(MetricsLambda):
    """Shares its operands as any `MetricsLambda` does. But their results are rounded already, so
    `formula` gets their totals, one argument for each."""

    def __init__(self, *operands: Metric, metrics_result_mode: str = "both") -> None:
        for operand in operands:
            if type(operand).compute is not Metric.compute:
                raise TypeError(
                    f"{type(self).__name__} reads the counts of {type(operand).__name__}, and would pass "
                    "over its own compute. Use MetricsLambda."
                )
        super().__init__(self.formula, *operands, metrics_result_mode=metrics_result_mode)

    def _combine(self) -> Any:
        result = self.function(*(operand._merged_totals(type(self).__name__) for operand in self.args))
        saw_nan = any(operand._rank_state.saw_nan for operand in self.args)
        return results.finish(results.spoil(result) if saw_nan else result, self._device)
