"""The mean average precision of a classifier."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..classification.curve_inputs import ScoreBatch, Scores
from ..classification.inputs import Labels, get_sequence_transform
from ..classification.ratios import sum_of_quotients
from ..classification.sweep import EveryScore, Sweep
from ..core.inputs import Inputs
from ..core.metric import Device, Metric, Terms, Totals
from ..core.overrides import warn_of_unused_hooks
from ..core.partial_results import warn_of_result
from ..core.settings import Setting, one_of
from ..core.tensors import unpack_pair
from ..statistics import Invalid
from ..statistics.masks import mask_of
from ..statistics.weights import WeightedSamples, in_whole_numbers, weights_of
from .thresholds import Thresholds, compare_across_ranks, sorted_thresholds

IGNITES_HOOKS = "_compute_recall_and_precision", "_compute_average_precision"

_Quotients = tuple[np.ndarray, np.ndarray, int]
"""A sum of numerators over denominators, and its divisor."""


@dataclass(frozen=True)
class _ScoresOfLabels(Inputs):
    """The shapes of `Labels`, with scores in all three forms. Each position becomes a row."""

    is_multilabel: bool

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        return unpack_pair(output, takes_single=True)

    def check(self, *tensors: torch.Tensor) -> str:
        layout = Labels(self.is_multilabel).check(*tensors)
        if tensors[0].dtype in (torch.int32, torch.int64):
            raise TypeError(
                f"y_pred must hold scores as floats, not predicted labels, got {tensors[0].dtype}"
            )
        return layout

    def read(self, *tensors: torch.Tensor) -> ScoreBatch:
        y_pred, y = tensors
        scores = _by_class(y_pred) if self.is_multilabel or y_pred.ndim > y.ndim else y_pred.flatten()
        return Scores(takes_columns=True).read(scores, _by_class(y) if self.is_multilabel else y.flatten())


def _by_class(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).reshape(-1, tensor.shape[1])


def _as_in_ignite(name: str, thresholds: Any) -> torch.Tensor | None:
    """It rounds a list of Python's floats to float32."""
    if thresholds is None:
        return None
    values = sorted_thresholds(name, thresholds)
    is_rounded = isinstance(thresholds, Sequence) and {*map(type, thresholds)} <= {int, float}
    return values.float().double() if is_rounded else values


class MeanAveragePrecision(Metric):
    """The mean average precision (mAP) of a classifier, with each class scored against the rest.

    A class's average precision is ``Σ (Rₙ - Rₙ₋₁) Pₙ`` over its recalls Rₙ and their precisions Pₙ. Equal
    scores are one step. For an object detector, use `ObjectDetectionAvgPrecisionRecall`.

    It takes float scores (N, classes, ...) with targets (N, ...), or scores with zeros and ones of the same
    shape. The result is a float for binary inputs, and otherwise a float64 tensor.

    >>> metric = MeanAveragePrecision(class_mean=None)
    >>> metric.update(([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.6, 0.4]], [0, 1, 1, 0]))
    >>> metric.compute().tolist()
    [0.75, 0.5833333333333334]

    A class without positive targets scores 0, with a warning if that lowers the mean. If no class has any,
    the weighted mean is NaN. The metric keeps all samples, and has no ``thresholds`` argument to bin them.

    Args:
        rec_thresholds: The recalls Rₙ, each with the precision at the highest score that reaches it. By
            default they are all the recalls that occur. As in ignite, a list is rounded to float32, so a
            recall of 1 / 10 does not reach 0.1. A float64 tensor is not rounded.
        class_mean: "macro" is the mean over the classes, and "weighted" weights them by their numbers of
            positives. "micro" ranks the scores of all classes together. None gives each class's own result.
        is_multilabel: Both sides have the shape (N, labels, ...).
    """

    rec_thresholds: Any = Setting(_as_in_ignite)
    class_mean = Setting(one_of("macro", "weighted", "micro", None))
    get_sequence_transform = staticmethod(get_sequence_transform)
    terms_are_per_sample = True

    def __init__(
        self,
        rec_thresholds: Thresholds | None = None,
        class_mean: str | None = "macro",
        is_multilabel: bool = False,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        warn_of_unused_hooks(self, "_prepare_output", *IGNITES_HOOKS)
        self.rec_thresholds, self.class_mean = rec_thresholds, class_mean
        compare_across_ranks(self, rec_thresholds=self.rec_thresholds)
        self.inputs = _ScoresOfLabels(bool(is_multilabel))
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: ScoreBatch) -> Terms:
        terms, (y_pred, y) = EveryScore().terms(batch), batch.tensors
        if y.shape != y_pred.shape:
            return terms
        # The curves also take -1 for a negative.
        is_bad = mask_of(lambda y: (y != 0) & (y != 1), y)
        return {**terms, "bad_target": Invalid(is_bad, "targets other than 0 and 1", y)}

    def formula(self, total: Totals) -> Any:
        is_binary = total.samples[0].shape[1] == 1
        sweeps = list(EveryScore().sweeps(_as_one_class(total) if self.class_mean == "micro" else total))
        positives = [int(sweep.positives[-1]) for sweep in sweeps]
        self._warn_of_absent_classes(positives)
        areas = list(map(self._area_under, sweeps))
        if is_binary:
            return sum_of_quotients(areas)
        if self.class_mean is None:
            result = [sum_of_quotients([area]) for area in areas]
        else:
            result = _mean(areas, positives if self.class_mean == "weighted" else [1] * len(areas))
        return torch.tensor(result, dtype=torch.float64, device="cpu")

    def _area_under(self, sweep: Sweep) -> _Quotients:
        positives = int(sweep.positives[-1]) or 1
        if self.rec_thresholds is None:
            steps = np.flatnonzero(np.diff(sweep.positives, prepend=0) != 0)
            widths, scale = np.diff(sweep.positives[steps], prepend=0), positives
            widths = widths if positives < 2**31 else widths.astype(object)
        else:
            recalls, thresholds = sweep.positives / positives, self.rec_thresholds.numpy()
            steps = recalls[:-1].astype(np.float64).searchsorted(thresholds)
            edges, scale = in_whole_numbers(thresholds)
            widths = np.diff(edges, prepend=0)
        hits = sweep.positives[steps]
        return widths * hits, hits + sweep.negatives[steps], scale

    def _warn_of_absent_classes(self, positives: list[int]) -> None:
        name, absent = type(self).__name__, [index for index, count in enumerate(positives) if not count]
        if len(absent) == len(positives):
            warn_of_result(f"{name} has no positive targets", stacklevel=4)
        elif absent and self.class_mean == "macro":
            warn_of_result(
                f"{name} has no positive targets for {len(absent)} of its classes, such as {absent[0]}, "
                'which count as 0 in the mean. With class_mean="weighted" they do not count.',
                stacklevel=4,
            )


def _as_one_class(total: Totals) -> Totals:
    samples = tuple(column.reshape(-1, 1) for column in total.samples)
    if (weights := weights_of(total.samples)) is not None:
        samples = WeightedSamples(samples)
        samples.weights = weights.repeat(total.samples[0].shape[1])
    return Totals(samples=samples)


def _mean(areas: list[_Quotients], weights: list[int]) -> float:
    if not (total := sum(weights)):
        return math.nan
    shares = [
        Fraction(weight, total * divisor) for weight, (_, _, divisor) in zip(weights, areas, strict=True)
    ]
    return sum_of_quotients(
        [
            (tops * share.numerator, bottoms, share.denominator)
            for (tops, bottoms, _), share in zip(areas, shares, strict=True)
        ]
    )
