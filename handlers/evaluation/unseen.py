"""Keeps what a step does on a repeated batch from leaving a trace."""

import copy
import sys
import warnings
from abc import ABC
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Number
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from ignite.engine import Engine, State
from torch.nn import Module

from ...common.generators import forked_generators, generator_states
from ...common.nested import map_tensors
from ...distributed.discovery import channel_of
from ...distributed.models.replicas import buffers_kept
from ..engine import internals
from ..engine.references import is_of_a_library, reachable, values_behind
from .models import models_behind


@contextmanager
def unseen(evaluator: Engine, models: Iterable[Module]) -> Iterator[None]:
    """For calls of the evaluator's step, outside its events. instep's metrics leave such a batch out."""
    roots = [("the step", internals.step_of(evaluator)), ("engine", evaluator)]
    metrics, before = [each for _, each in reachable(roots, _ForeignMetric)], _tallies(roots)
    with ExitStack() as stack:
        stack.enter_context(_replaced(evaluator, "state", _stand_in_for(evaluator.state)))
        for name in ("fire_event", "terminate", "terminate_epoch", "interrupt"):
            stack.enter_context(_replaced(evaluator, name, _do_nothing))
        for metric in metrics:
            stack.enter_context(_replaced(metric, "update", _do_nothing))
        stack.enter_context(buffers_kept([*models, *models_behind(evaluator).values()]))
        stack.enter_context(_generators_kept())
        yield
    if changed := [name for name, tally in _tallies(roots).items() if before.get(name, tally) != tally]:
        warnings.warn(
            f"The evaluator's step adds to {changed[0]}, and so it did for a batch that this rank only "
            "repeated to keep a sharded model in step. Return such values from the step, and collect them in "
            "a handler of ITERATION_COMPLETED, which never sees a repeated batch.",
            stacklevel=1,
        )


class _Updated(ABC):  # noqa: B024
    """Any class with a metric's methods."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return all(callable(getattr(other, name, None)) for name in ("reset", "update", "compute"))


class _ForeignMetric(ABC):  # noqa: B024
    """One whose ``update`` is the user's or another library's, and knows nothing of repeated batches."""

    @classmethod
    def __subclasshook__(cls, other: Any) -> bool:
        is_ours = str(getattr(getattr(other, "update", None), "__module__", "")).startswith("instep.")
        return not is_ours and other.__dictoffset__ != 0 and issubclass(other, _Updated)


_HOLD_THE_USERS = Module, Engine, State, FunctionType, MethodType, partial, SimpleNamespace


def _tallies(roots: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """For each value in which a step could collect something, what would then differ."""
    tallies: dict[str, Any] = {}
    for name, value in values_behind(roots, _keeps_its_own_books):
        if isinstance(value, list | dict | set | deque):
            tallies.setdefault(name, len(value))
        elif isinstance(value, Number):
            tallies.setdefault(name, repr(value))
        elif type(value) is torch.Tensor:
            tallies.setdefault(name, (id(value), value.is_inference() or value._version))
    return tallies


def _keeps_its_own_books(value: Any) -> bool:
    """Such as a metric or a logger, whose attributes are none of the user's."""
    package = type(value).__module__.partition(".")[0]
    is_foreign = is_of_a_library(type(value)) or package in sys.stdlib_module_names
    return isinstance(value, _Updated) or (is_foreign and not isinstance(value, _HOLD_THE_USERS))


def _stand_in_for(state: Any) -> Any:
    """With its own copy of whatever the step may keep there."""
    twin = copy.copy(state)
    for name, value in list(vars(twin).items()):
        if name not in ("dataloader", "batch", "output"):
            setattr(twin, name, map_tensors(torch.Tensor.clone, value))
    return twin


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


@contextmanager
def _replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(holder)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def _generators_kept() -> Iterator[None]:
    backend = channel_of(None).backend
    on_device = backend.device_rng_state()
    try:
        with forked_generators(generator_states()):
            yield
    finally:
        backend.set_device_rng_state(on_device)
