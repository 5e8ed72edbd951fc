"""Keeps what a step does on a repeated batch from leaving a trace."""

import copy
import warnings
from abc import ABC
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from ignite.engine import Engine
from torch.nn import Module

from ...common.generators import forked_generators, generator_states
from ...common.nested import map_tensors
from ...distributed.discovery import channel_of
from ...distributed.models.replicas import buffers_kept
from ..engine import internals
from .models import models_behind, reachable


@contextmanager
def unseen(evaluator: Engine, models: Iterable[Module]) -> Iterator[None]:
    """For calls of the evaluator's step, outside its events. instep's metrics leave such a batch out."""
    step = [("the step", internals.step_of(evaluator))]
    metrics = [each for _, each in reachable([*step, ("engine", evaluator)], _ForeignMetric)]
    lists = {name: (each, len(each)) for name, each in reachable(step, list, stop_at=_KEEP_THEIR_OWN_LISTS)}
    with ExitStack() as stack:
        stack.enter_context(_replaced(evaluator, "state", _stand_in_for(evaluator.state)))
        for name in ("fire_event", "terminate", "terminate_epoch", "interrupt"):
            stack.enter_context(_replaced(evaluator, name, _do_nothing))
        for metric in metrics:
            stack.enter_context(_replaced(metric, "update", _do_nothing))
        stack.enter_context(buffers_kept([*models, *models_behind(evaluator).values()]))
        stack.enter_context(_generators_kept())
        yield
    if grown := [name for name, (each, length) in lists.items() if len(each) > length]:
        warnings.warn(
            f"The evaluator's step adds to {grown[0]}, and so it did for a batch that this rank only "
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


_KEEP_THEIR_OWN_LISTS = (Module, Engine, _Updated)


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
