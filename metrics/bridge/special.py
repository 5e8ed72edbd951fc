"""The few classes of torchmetrics that are known by name. All others are judged by what they do."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .errors import UnmergeableError

# The checks would refuse most of these too, but only at compute, and without naming what serves instead.
_REFUSED = {
    "BootStrapper": "it resamples at random in each update. Use instep's Bootstrap, with a metric of instep",
    "MetricTracker": "it keeps earlier results. Wrap the metric inside it",
    "MinMaxMetric": "it keeps earlier results. Wrap the metric inside it",
    "PerceptualPathLength": "it takes a generator and draws its own samples. Call it by itself",
    "Running": "it depends on which batches came last. Wrap the metric inside it, and give that to instep's "
    "RunningAverage",
}
# Their update needs the running mean, and their own merge of ranks fails for small or constant batches.
_REPLAYED = ("NormalizedRootMeanSquaredError", "PearsonCorrCoef")
# They keep lists, but the order of the samples changes only their rounding, which may be coarse.
_ORDERLESS = (
    *_REPLAYED,
    *("BinaryCalibrationError", "MulticlassCalibrationError"),
    *("BinaryPrecisionRecallCurve", "MulticlassPrecisionRecallCurve", "MultilabelPrecisionRecallCurve"),
    *("CalinskiHarabaszScore", "DaviesBouldinScore", "DunnIndex"),
)
# Their compute shuffles the samples.
_SHUFFLING = ("InceptionScore", "KernelInceptionDistance")
# Its compute replaces sys.stdout for a while. Two threads that did so at once could leave it replaced.
_REDIRECTING = ("MeanAveragePrecision",)
# Their update adds group by group, and may meet one too many.
_FAILING_HALFWAY = ("BinaryFairness", "BinaryGroupStatRates")
# It sums that attribute outside its states. Its compute wants a tensor there, but the result is without it.
_UNUSED = {"RootMeanSquaredErrorUsingSlidingWindow": "rmse_map"}

_stdout_lock = threading.RLock()


def refuse_if_known(metric: Any) -> None:
    if name := _base_among(metric, _REFUSED):
        raise UnmergeableError(_REFUSED[name])


def is_replayed(metric: Any) -> bool:
    """Whether its inputs are kept, and given to it in order at ``compute``."""
    return _base_among(metric, _REPLAYED) is not None


def is_orderless(metric: Any) -> bool:
    return _base_among(metric, _ORDERLESS) is not None


def may_fail_halfway(metric: Any) -> bool:
    return _base_among(metric, _FAILING_HALFWAY) is not None


def unused_attribute(metric: Any) -> str | None:
    return _UNUSED.get(type(metric).__name__) if is_torchmetrics_own(metric) else None


def is_torchmetrics_own(value: Any) -> bool:
    return type(value).__module__.startswith("torchmetrics.")


def guarded(metric: Any, compute: Callable[[], Any]) -> Callable[[], Any]:
    """That ``compute``, made safe to run on each rank."""
    if _base_among(metric, _SHUFFLING):
        return _within(_SeededShuffles)(compute)
    return _within(lambda: _stdout_lock)(compute) if _base_among(metric, _REDIRECTING) else compute


@contextmanager
def _within(context: Callable[[], Any]) -> Iterator[None]:
    with context():
        yield


class _SeededShuffles(TorchFunctionMode):
    """Draws as after ``torch.manual_seed(0)``, but leaves the global generator, which threads share."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = {"generator": self._generator, "device": "cpu"} if func is torch.randperm else {}
        return func(*args, **own | (kwargs or {}))


def _base_among(metric: Any, names: Collection[str]) -> str | None:
    bases = (base.__name__ for base in type(metric).__mro__ if base.__module__.startswith("torchmetrics."))
    return next((name for name in bases if name in names), None)
