"""The public attributes of the catalogue's metrics. Setting one takes effect, or is refused."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch

from ...common.arguments import check_choice
from ...common.nested import map_tensors
from ...distributed.discovery import channel_of, local
from .metric import Metric
from .overrides import overrides
from .state import State

Value = TypeVar("Value")


class Setting(Generic[Value]):
    """An attribute that ``terms`` reads. A new value holds for the batches that follow.

    Args:
        check: Gets the attribute's name and a value, and returns the value to keep.
        needs_reset: Terms from before and after a change cannot be added up.
    """

    def __init__(self, check: Callable[[str, Any], Value], *, needs_reset: bool = False) -> None:
        self._check, self._needs_reset = check, needs_reset

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, metric: Metric | None, owner: type) -> Value:
        if metric is None:
            return cast(Value, self)
        if self._name not in vars(metric):
            raise AttributeError(self._name)
        return vars(metric)[self._name]

    def __set__(self, metric: Metric, value: Any) -> None:
        given, value, state = value, self._check(self._name, value), metric._rank_state
        state.release_feeds()
        # It is no error yet, since an attached metric keeps its samples until the next run resets it.
        if self._needs_reset and state.layout is not None and value != vars(metric)[self._name]:
            state.failure = f"{type(metric).__name__} had samples when its {self._name} was changed"
        # Once the constructor has run, ranks and saved states are compared by the new value.
        if "_device" in vars(metric):
            metric._metric_identity.note_argument(self._name, given)
        vars(metric)[self._name] = value


class ReadOnly(Generic[Value]):
    """An attribute that ignite's metric keeps, and ours works out. A subclass may use the name for its own.

    Args:
        read: Gets the metric, and returns the value.
        instead: What to do in place of setting it.
    """

    def __init__(self, read: Callable[[Any], Value], instead: str = "Build a new metric") -> None:
        self._read, self._instead = read, instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, metric: Metric | None, owner: type) -> Value:
        if metric is None:
            return cast(Value, self)
        if self._name in vars(metric):
            return vars(metric)[self._name]
        # A change in place would be lost, and torch refuses one to a tensor from inference mode.
        with torch.inference_mode():
            return map_tensors(lambda tensor: tensor.to(metric._device, copy=True), self._read(metric))

    def __set__(self, metric: Metric, value: Any) -> None:
        problem = f"Setting {type(metric).__name__}.{self._name} cannot change its result. {self._instead}."
        if type(metric).__module__.startswith("instep."):
            raise AttributeError(problem)
        is_first = self._name not in vars(metric) and "_device" in vars(metric)
        is_read = any(overrides(type(metric), method) for method in ("terms", "formula", "compute"))
        if is_first and not is_read and not _is_same(getattr(metric, self._name, value), value):
            warnings.warn(problem, stacklevel=3)
        vars(metric)[self._name] = value


def one_of(*choices: Any) -> Callable[[str, Any], Any]:
    """A check for a `Setting`."""

    def check(name: str, value: Any) -> Any:
        check_choice(name, value, choices)
        return value

    return check


def own_total(read: Callable[[Any, dict[str, Any]], Value]) -> ReadOnly[Value]:
    """``read(metric, statistics)``, of this rank alone. What was loaded counts once, on rank 0."""

    def total(metric: Metric) -> Value:
        # Inside a wrapper, a metric has nothing but the totals that it is handed.
        snapshot = metric._rank_state.merged if metric._metric_identity.is_stand_in else None
        snapshot = snapshot or metric._own_state().snapshot(with_restored=channel_of(metric._group).rank == 0)
        return read(metric, snapshot.values())

    return ReadOnly(total, "Use reset, update, merge or load_state_dict")


def _as_function(metric: Metric) -> Callable[[Any, Any], Any]:
    """The metric of just the ``(y_pred, y)`` that it is called with."""

    def compute_fn(y_pred: Any, y: Any) -> Any:
        alone = object.__new__(type(metric))
        vars(alone).update(vars(metric), _rank_state=State(), _feed=None, _group=local())
        Metric.update(alone, (y_pred, y))
        return Metric.compute(alone)

    return compute_fn


def _is_same(own: Any, value: Any) -> bool:
    """One number may stand for one in each place."""
    own, value = (np.array(map_tensors(torch.Tensor.tolist, each), object) for each in (own, value))
    return (value.ndim == 0 or own.shape == value.shape) and bool((own == value).all())


COMPUTE_FN = ReadOnly(_as_function, "Give your function to EpochMetric")
"""For the metrics that ignite builds on its EpochMetric."""
