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
    """The result of `RocCurve`: false positive rates, true positive rates and falling thresholds."""

    fpr: torch.Tensor
    tpr: torch.Tensor
    thresholds: torch.Tensor


class PrecisionRecallPoints(NamedTuple):
    """The result of `PrecisionRecallCurve`. The last precision and recall have no threshold."""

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
    """The area under the ROC curve (AUROC), as a float.

    ::

        P(a positive scores above a negative) + P(they tie) / 2

    It takes scores and targets of shape (N,). Scores (N, classes), with targets (N, classes) or (N,), give
    the mean over the classes, each against the rest. Logits need no sigmoid. Without both positive and
    negative targets the result is NaN, with a warning. The :doc:`catalogue </reference/catalogue>` has the
    rules that all curves share.

    >>> metric = ROC_AUC()
    >>> metric.update(([0.9, 0.2, 0.6, 0.6], [1, 0, 0, 1]))
    >>> metric.compute()
    0.875

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
        thresholds: Keeps counts in bins, in constant memory, instead of all samples. The result is then that
            of scores rounded down to a threshold. An integer spaces that many thresholds evenly from 0 to 1,
            and warns of scores outside that range. A rising list may have any range.
        ignore_absent: The mean leaves out the classes that have no positive target on any rank, unless that
            is all of them.
    """

    _needs_negatives = True

    def formula(self, total: Totals) -> Any:
        sweeps = self._sweeps(total)
        pairs = [2 * int(sweep.positives[-1]) * int(sweep.negatives[-1]) for sweep in sweeps]
        return Ratios(list(map(_doubled_area, sweeps, pairs)), pairs).mean() if all(pairs) else math.nan


class AveragePrecision(_MeanArea):
    """The average precision, which sums up the precision-recall curve (AUPRC), as a float.

    ::

        Σ (Rₙ - Rₙ₋₁) Pₙ

    Rₙ and Pₙ are the recall and the precision at the n-th highest threshold. Without positive targets the
    result is 0, with a warning. The inputs and the arguments are those of `ROC_AUC`.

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
    """The ROC curve: the false and the true positive rate at each threshold, from infinity down.

    It takes scores and targets of shape (N,). The result is the named tuple ``(fpr, tpr, thresholds)`` of
    float64 tensors, where ``fpr = FP / negatives`` and ``tpr = TP / positives``. As in scikit-learn, a point
    that lies midway between its neighbours is left out, unless ``thresholds`` is given.

    >>> metric = RocCurve()
    >>> metric.update(([3.0, 2.0, 1.0], [1, 0, 1]))
    >>> fpr, tpr, thresholds = metric.compute()
    >>> fpr.tolist(), tpr.tolist(), thresholds.tolist()
    ([0.0, 0.0, 1.0, 1.0], [0.0, 0.5, 0.5, 1.0], [inf, 3.0, 2.0, 1.0])

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
        thresholds: Fixed thresholds, for constant memory, as in `ROC_AUC`.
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
    """The precision-recall curve: the precision and the recall at each threshold, from the lowest up.

    It takes scores and targets of shape (N,). The result is the named tuple
    ``(precision, recall, thresholds)`` of float64 tensors. The curve ends in a point with precision 1 and
    recall 0, which has no threshold. Precision is 1 at a threshold that no score reaches. Without positive
    targets recall is 1, with a warning.

    >>> metric = PrecisionRecallCurve(thresholds=3)
    >>> metric.update(([0.9, 0.6, 0.3, 0.1], [1, 0, 1, 0]))
    >>> precision, recall, thresholds = metric.compute()
    >>> precision.tolist(), recall.tolist(), thresholds.tolist()
    ([0.5, 0.5, 1.0, 1.0], [1.0, 0.5, 0.0, 0.0], [0.0, 0.5, 1.0])

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
        thresholds: Fixed thresholds, for constant memory, as in `ROC_AUC`.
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
