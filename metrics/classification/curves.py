"""The ROC and precision-recall curves, and the areas under them. Scores are only ever compared."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Metric, Terms, Totals
from ..core.partial_results import warn_of_result
from ..core.settings import COMPUTE_FN
from .curve_inputs import ScoreBatch, Scores
from .outcomes import check_ignore_absent
from .ratios import Ratios, sum_of_quotients
from .sweep import Bins, EveryScore, Sweep


class RocPoints(NamedTuple):
    fpr: torch.Tensor
    tpr: torch.Tensor
    thresholds: torch.Tensor


class PrecisionRecallPoints(NamedTuple):
    precision: torch.Tensor
    recall: torch.Tensor
    thresholds: torch.Tensor


class _OverThresholds(Metric):
    compute_fn = COMPUTE_FN
    terms_are_per_sample = True
    _needs_negatives = _ignore_absent = False

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        thresholds: int | Sequence[float] | torch.Tensor | None = None,
        group: GroupLike = None,
    ) -> None:
        self._store = EveryScore() if thresholds is None else Bins(thresholds)
        if isinstance(self._store, Bins) and not isinstance(thresholds, int):
            # Ranks and saved states must agree on the values, even if they came as a tensor.
            self._metric_identity.arguments["thresholds"] = repr(self._store.edges.tolist())
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: ScoreBatch) -> Terms:
        return self._store.terms(batch)

    def _sweeps(self, total: Totals) -> list[Sweep]:
        """One for each class."""
        name = type(self).__name__
        if getattr(total, "minus_ones", 0) and total.zeros:
            raise ValueError(f"{name} was given targets of both 0 and -1. Only one can mark the negatives.")
        sweeps = dict(enumerate(self._store.sweeps(total)))
        absent, classes = [i for i, sweep in sweeps.items() if not sweep.positives[-1]], len(sweeps)
        can_be_ignored = len(absent) < classes
        if self._ignore_absent and can_be_ignored:
            sweeps, absent = {i: sweep for i, sweep in sweeps.items() if sweep.positives[-1]}, []
        without_negatives = [i for i, sweep in sweeps.items() if not sweep.negatives[-1]]
        for kind, lacking, cure in [
            ("positive", absent, ". ignore_absent=True leaves those out." * can_be_ignored),
            ("negative", without_negatives if self._needs_negatives else [], ""),
        ]:
            if lacking:
                which = f" for {len(lacking)} of its classes, such as {lacking[0]}" * (classes > 1)
                warn_of_result(f"{name} has no {kind} targets{which}{cure}", stacklevel=4)
        return list(sweeps.values())


class _MeanArea(_OverThresholds):
    inputs = Scores(takes_columns=True)

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        thresholds: int | Sequence[float] | torch.Tensor | None = None,
        ignore_absent: bool = False,
        group: GroupLike = None,
    ) -> None:
        self._ignore_absent = check_ignore_absent(ignore_absent)
        super().__init__(
            output_transform, check_compute_fn, device, skip_unrolling, thresholds=thresholds, group=group
        )


class ROC_AUC(_MeanArea):
    """P(a positive scores above a negative) + P(they tie) / 2. Without both kinds it is NaN, and warns.

    Takes scores and targets of shape (N,). Scores (N, C), with targets (N, C) or labels (N,), give the
    mean over the classes, each against the rest. Logits need no sigmoid.

    >>> metric = ROC_AUC()
    >>> metric.update(([0.9, 0.2, 0.6, 0.6], [1, 0, 0, 1]))
    >>> metric.compute()
    0.875

    Args:
        check_compute_fn: Has no effect.
        thresholds: Keeps counts in bins, in constant memory, and not the samples. Each score is rounded
            down to a threshold. Give a rising list, or how many to space evenly from 0 to 1.
        ignore_absent: The mean leaves out the classes that have no positive target on any rank, unless
            that is all of them.
    """

    _needs_negatives = True

    def formula(self, total: Totals) -> Any:
        sweeps = self._sweeps(total)
        pairs = [2 * int(sweep.positives[-1]) * int(sweep.negatives[-1]) for sweep in sweeps]
        return Ratios(list(map(_doubled_area, sweeps, pairs)), pairs).mean() if all(pairs) else math.nan


class AveragePrecision(_MeanArea):
    """Σ (Rₙ - Rₙ₋₁) Pₙ over falling thresholds. Without positives it is 0, and warns.

    Takes the inputs and arguments of `ROC_AUC`.

    >>> metric = AveragePrecision()
    >>> metric.update(([0.9, 0.8, 0.7, 0.6], [1, 0, 0, 1]))
    >>> metric.compute()
    0.75
    """

    def formula(self, total: Totals) -> Any:
        sweeps, sums = self._sweeps(total), []
        for sweep in sweeps:
            gained = np.diff(sweep.positives, prepend=0)
            steps = np.flatnonzero(gained != 0)
            hits, positives = sweep.positives[steps], int(sweep.positives[-1])
            gained = gained[steps].astype(np.int64 if positives < 2**31 and hits.dtype != object else object)
            sums.append((gained * hits, hits + sweep.negatives[steps], positives * len(sweeps)))
        return sum_of_quotients(sums)


class RocCurve(_OverThresholds):
    """FP / negatives and TP / positives at falling thresholds, from infinity down.

    Takes scores and targets of shape (N,), and ``thresholds`` as `ROC_AUC` does. As in scikit-learn, a
    point midway between its neighbours is left out, unless ``thresholds`` is given.

    >>> metric = RocCurve()
    >>> metric.update(([3.0, 2.0, 1.0], [1, 0, 1]))
    >>> fpr, tpr, thresholds = metric.compute()
    >>> fpr.tolist(), tpr.tolist(), thresholds.tolist()
    ([0.0, 0.0, 1.0, 1.0], [0.0, 0.5, 0.5, 1.0], [inf, 3.0, 2.0, 1.0])
    """

    inputs = Scores(takes_columns=False)
    _unfit_for = ("Bootstrap",)
    _needs_negatives = True

    def formula(self, total: Totals) -> Any:
        (sweep,) = self._sweeps(total)
        kept = np.ones(len(sweep.thresholds), bool)
        if isinstance(self._store, EveryScore):
            kept[1:-1] = (np.diff(sweep.negatives, 2) != 0) | (np.diff(sweep.positives, 2) != 0)
        alarms, hits = (
            _joined([0], sweep.rounded(each[kept])) for each in (sweep.negatives, sweep.positives)
        )
        return RocPoints(alarms / alarms[-1], hits / hits[-1], _joined([math.inf], sweep.thresholds[kept]))


class PrecisionRecallCurve(_OverThresholds):
    """TP / (TP + FP) and TP / positives at rising thresholds, and a last point (1, 0) that has none.

    Takes scores and targets of shape (N,), and ``thresholds`` as `ROC_AUC` does. Precision is 1 at a
    threshold that no score reaches. Without positives recall is 1, and it warns.

    >>> metric = PrecisionRecallCurve(thresholds=3)
    >>> metric.update(([0.9, 0.6, 0.3, 0.1], [1, 0, 1, 0]))
    >>> precision, recall, thresholds = metric.compute()
    >>> precision.tolist(), recall.tolist(), thresholds.tolist()
    ([0.5, 0.5, 1.0, 1.0], [1.0, 0.5, 0.0, 0.0], [0.0, 0.5, 1.0])
    """

    inputs = Scores(takes_columns=False)
    _unfit_for = ("Bootstrap",)

    def formula(self, total: Totals) -> Any:
        (sweep,) = self._sweeps(total)
        hits, alarms = (
            _joined(sweep.rounded(each[::-1]), [0]) for each in (sweep.positives, sweep.negatives)
        )
        precision, recall = (hits / (hits + alarms)).nan_to_num(1.0), (hits / hits[0]).nan_to_num(1.0)
        recall[-1] = 0.0
        return PrecisionRecallPoints(precision, recall, _joined(sweep.thresholds[::-1]))


def _doubled_area(sweep: Sweep, most: int) -> int:
    """Twice the trapezoids under the ROC curve of counts, which is a whole number of at most ``most``."""
    hits, alarms = (np.concatenate([[0], counts]) for counts in (sweep.positives, sweep.negatives))
    widths = np.diff(alarms).astype(np.int64 if most < 2**63 else object, copy=False)
    return int(np.dot(widths, hits[1:] + hits[:-1]))


def _joined(*parts: Any) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.float64))
