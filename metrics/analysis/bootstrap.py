"""A metric with a confidence interval."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric as IgniteMetric

from ...common.arguments import check_int, check_number
from ...common.columns import Column, check_column
from ...common.nested import Keys, leaves, map_leaves, spell
from ...common.results import Interval
from ..core.errors import TooLargeError
from ..core.metric import Metric
from ..core.metric_group import MetricGroup
from ..core.partial_results import MISSING, computing_parts, or_missing, warn_of_result
from .collecting.choice import routes_in
from .collecting.columns import Role, Use
from .ledger.grouping import grouped
from .ledger.ledger import SEEN, Ledger
from .ledger.resampling import Resampler
from .wrapper import Evaluator, Wrapper

_FEWEST_TO_TRUST = 20
_MOST_RESULTS = 1 << 27
_ROUNDING = 1e-12
_Numbers = dict[Keys, np.ndarray]


class Bootstrap(Wrapper):
    """A metric with a confidence interval, from resampling its samples with replacement.

    The result is an `Interval`, or a dict or list of them if the metric gives a dict or list. The bounds
    are percentiles of the metric's results for the resamples, as with SciPy's ``method="percentile"``. They
    are the same at any world size, and in every release.

    >>> from instep.metrics import Accuracy
    >>> metric = Bootstrap(Accuracy())
    >>> metric.update(([1] * 80 + [0] * 20, [1] * 100))
    >>> interval = metric.compute()
    >>> interval.value, round(interval.low, 2), round(interval.high, 2)
    (0.8, 0.72, 0.88)

    Attached to an engine, it writes ``name``, ``name/low`` and ``name/high`` as plain numbers.

    All the metrics inside one Bootstrap get the same resamples, so ``Bootstrap(a - b)`` is a paired
    comparison. A sample of a `Weighted` metric keeps its weight when it is drawn.

    It warns in these cases:

    - There are fewer than 20 samples or clusters.
    - The metric warns for some resamples, or has no result for some. Those without a result are left out.
    - Over three quarters of the resamples fall on one side of the result. Repeated samples bias some
      results, such as an average precision over many classes, the widest of several gaps, or a clustering
      score. Much of that shift cancels in ``Bootstrap(a - b)``.

    An accuracy of 1 has an interval of zero width, since every resample has that accuracy.

    Args:
        metric: A metric, a group or arithmetic. A curve has no interval, but a number that a
            `MetricsLambda` makes from a curve has one.
        resamples: How many resamples to draw.
        confidence: The interval's level, between 0 and 1.
        seed: Picks the resamples. It must be the same on all ranks.
        cluster: A column of ids, such as each sample's patient: a key of a dict output, an index into a
            tuple, or a function of the output. Samples with the same id are drawn together. Without it,
            related samples give an interval that is too narrow.

    Raises:
        TypeError: For `FID`, `HSIC`, `MaximumMeanDiscrepancy` and `from_torchmetrics`, which keep no terms
            for each sample, and for a class of your own that does not set ``terms_are_per_sample``.

    Note:
        It stores the terms of each sample or cluster, and not the inputs: about 40 bytes for an accuracy,
        and 100 for a mean error. Every rank receives those of all ranks, and computes all resamples. More
        than 1 GiB for one metric is an error, and so are more than 2²⁷ numbers in the resamples' results.
    """

    _gives_interval = True

    def __init__(
        self,
        metric: IgniteMetric,
        resamples: int = 1000,
        confidence: float = 0.95,
        seed: int = 0,
        cluster: Column | None = None,
    ) -> None:
        self._resamples, self._seed = check_int("resamples", resamples, 2), check_int("seed", seed, 0)
        self._tail = (1 - check_number("confidence", confidence, 0, inclusive=False)) / 2
        if self._tail <= 0:
            raise ValueError(f"confidence must be below 1, such as 0.95, got {confidence}")
        _check_has_interval(metric)
        self._has_clusters = cluster is not None
        column = None if cluster is None else check_column("cluster", cluster)
        super().__init__(
            metric, Use(Role.SAMPLE if cluster is None else Role.CLUSTER, "Bootstrap's cluster", column)
        )

    def _result_of(self, views: Sequence[Any], evaluate: Evaluator) -> Any:
        if not any(SEEN in view.tables and view.tables[SEEN].total() for view in views):
            raise NotComputableError("Bootstrap has no samples on any rank")
        resampler = Resampler(views, self._has_clusters)
        result = evaluate(resampler.whole())
        if any(fewest < _FEWEST_TO_TRUST for fewest in map(_fewest_counted, views)):
            units = "clusters" if self._has_clusters else "samples"
            where = " in some slices" if any(len(view.labels) > 1 for view in views) else ""
            warn_of_result(
                f"Bootstrap has fewer than {_FEWEST_TO_TRUST} {units}{where}, so its interval is too narrow"
            )
        values = _numbers_in(result)
        if self._resamples * sum(value.size for value in values.values()) > _MOST_RESULTS:
            raise TooLargeError(
                f"Bootstrap keeps at most {_MOST_RESULTS:,} numbers of its resamples' results. Ask for "
                "fewer resamples, or for a part of the result."
            )
        resampled = {
            keys: np.full((self._resamples, *value.shape), math.nan) for keys, value in values.items()
        }
        for index, numbers in enumerate(self._results_of_resamples(resampler, evaluate)):
            for keys in numbers.keys() & resampled.keys():
                if numbers[keys].shape != values[keys].shape:
                    raise TypeError(f"Bootstrap needs results of one shape, but result{spell(keys)} changes")
                resampled[keys][index] = numbers[keys]
        bounds = (self._bounds(resampled[keys], values[keys], keys) for keys in values)
        return map_leaves(
            lambda value: value if value is MISSING else _interval(value, *next(bounds)), result
        )

    def _results_of_resamples(self, resampler: Resampler, evaluate: Evaluator) -> Iterator[_Numbers]:
        known: dict[bytes, _Numbers] = {}
        warnings: dict[str, None] = {}
        for times in resampler.draws(self._resamples, self._seed):
            key = times.tobytes() if resampler.has_few_kinds else b""
            if not key or key not in known:
                with computing_parts() as noted:
                    known[key] = _numbers_in(or_missing(evaluate, resampler.resample(times)))
                warnings |= dict.fromkeys(note for note in noted if isinstance(note, str))
            yield known[key]
        # Their texts may differ in a number.
        for warning in list(warnings)[:1]:
            warn_of_result(f"In some of Bootstrap's resamples, {warning}")

    def _bounds(self, resampled: np.ndarray, value: np.ndarray, keys: Keys) -> list[np.ndarray]:
        """Between the two nearest results, as in NumPy and SciPy."""
        counts = (~np.isnan(resampled)).sum(0) * ~np.isnan(value)
        if ((counts < self._resamples) & ~np.isnan(value)).any():
            warn_of_result(
                f"Bootstrap has no result{spell(keys)} for some resamples, as when one lacks a class. Its "
                "interval is that of the others."
            )
        if _is_shifted(resampled, value, counts):
            warn_of_result(
                "Most of Bootstrap's resamples fall on one side of the result, so the interval is shifted: "
                "repeated samples bias this metric. Use only the interval's width, or take a plain "
                "difference of two models or subgroups, Bootstrap(a - b), in which much of that cancels."
            )
        resampled.sort(0)
        bounds = []
        for share in (self._tail, 1 - self._tail):
            place = share * np.maximum(counts - 1, 0)
            below, above = (
                np.take_along_axis(resampled, np.asarray(rounded(place), int)[None], 0)[0]
                for rounded in (np.floor, np.ceil)
            )
            with np.errstate(invalid="ignore"):
                between = below + (above - below) * (place % 1)
            # Beside an infinity, the bound is that infinity.
            between = np.where(np.isinf(below), below, np.where(np.isinf(above), above, between))
            bounds.append(np.where(counts > 0, between, math.nan))
        return bounds


def _fewest_counted(ledger: Ledger) -> float:
    """How many samples or clusters the smallest slice has that the metric does not ignore."""
    if (counts := ledger.tables.get("count:Count")) is None or not counts.length:
        return math.inf
    counted = np.flatnonzero(sum((limb != 0 for limb in counts.values.values()), np.zeros(counts.length)))
    slices = grouped([key[counted] for key in counts.keys[1:]], len(counted))
    return min(np.bincount(slices.of_rows), default=math.inf)


def _check_has_interval(metric: Any) -> None:
    for route in routes_in(metric, "Bootstrap").values():
        if any(isinstance(step, Use) and step.role in (Role.SAMPLE, Role.CLUSTER) for step in route):
            raise TypeError("Bootstrap cannot take another Bootstrap. Keep the outer one.")
    for shown in _shown_by(metric):
        if "Bootstrap" in shown._unfit_for:
            raise TypeError(
                f"Bootstrap cannot take {type(shown).__name__}, whose result is not a fixed set of numbers"
            )


def _shown_by(metric: Metric) -> list[Metric]:
    """The metrics whose results are parts of its own. A function may make a number of anything."""
    if isinstance(metric, Wrapper):
        return _shown_by(metric._metric)
    parts: Any = metric._parts() if isinstance(metric, MetricGroup) else None
    return [metric] if parts is None else [shown for part in parts for shown in _shown_by(part)]


def _is_shifted(resampled: np.ndarray, value: np.ndarray, counts: np.ndarray) -> bool:
    """Whether over three quarters fall on one side, beyond chance. Equal results are on neither."""
    differs = ~np.isclose(resampled, value, rtol=_ROUNDING, atol=_ROUNDING)
    most = np.maximum((differs & (resampled > value)).sum(0), (differs & (resampled < value)).sum(0))
    return bool((most > 0.75 * counts + np.sqrt(counts)).any())


def _numbers_in(result: Any) -> _Numbers:
    numbers = {}
    for keys, value in leaves(result):
        if value is MISSING:
            continue
        if not isinstance(value, Real | torch.Tensor | np.ndarray):
            raise TypeError(f"Bootstrap needs numbers, but result{spell(keys)} is {value!r:.80}")
        numbers[keys] = np.array(
            value.cpu().double().numpy() if torch.is_tensor(value) else value, np.float64
        )
    return numbers


def _interval(value: Any, low: np.ndarray, high: np.ndarray) -> Interval:
    if not low.ndim:
        return Interval(float(value), float(low), float(high))
    if isinstance(value, np.ndarray):
        return Interval(value, low, high)
    return Interval(value, *(torch.from_numpy(bound).to(value.device) for bound in (low, high)))
