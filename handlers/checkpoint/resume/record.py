"""What a checkpoint holds of a run beside ``to_save``: its progress, companions, results and ranks.

The companions are the metrics and the early stopping that belong to the trainer.
"""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ....common.nested import leaves
from ....common.protocols import NoStateError, SavedWithRun
from ....distributed.exchange.channel import Channel
from ...early_stopping import EarlyStopping
from ...engine.run import Run
from .. import payload
from .data import capture_data
from .rank_state import gather_rank_states

NO_RECORD: Mapping[str, Any] = {"progress": None, "companions": {}, "results": [], "ranks": []}
"""Stands in for the record in a file of ignite's."""

_MOST_ELEMENTS = 1 << 16


def capture_record(
    trainer: Run, objects: Mapping[str, Any], channel: Channel, writer: int, tag: str
) -> dict[str, Any]:
    """Every rank calls it."""
    progress = trainer.progress
    return {
        "progress": progress
        and {name: getattr(progress, name) for name in ("epoch", "iteration", "steps", "stop")},
        "data": channel.gather(tag, capture_data(trainer, objects)),
        "companions": _collect_companions(trainer, objects, channel, tag),
        "results": channel.gather(tag, _collect_results(trainer)),
        "ranks": gather_rank_states(objects, channel, writer, tag),
    }


def find_nan_in_buffers(record: Mapping[str, Any] | None) -> str | None:
    for rank, state in enumerate(record["ranks"] if record else []):
        for name, buffer in state["buffers"].items():
            if payload.has_nan(buffer):
                return f"{name} on rank {rank}"
    return None


def restore_companions(trainer: Run, objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """The user did not ask for these, so one that has changed since must not prevent the resume."""
    for name, companion in _companions(trainer, objects).items():
        try:
            if name in states:
                companion.load_state_dict(states[name])
        except ValueError as error:
            warnings.warn(f"{type(companion).__name__} starts afresh. {error}", stacklevel=1)


def restore_results(trainer: Run, results: Mapping[str, Any]) -> None:
    """``state.output`` and ``state.metrics``, which handlers read before a resumed run has taken a step."""
    trainer.engine.state.output = results["output"]
    for run, metrics in zip((trainer, *trainer.evaluators), results["metrics"], strict=False):
        run.engine.state.metrics.update(metrics)


def _collect_companions(
    trainer: Run, objects: Mapping[str, Any], channel: Channel, tag: str
) -> dict[str, Any]:
    """A metric's state takes all ranks, so it is left out unless all have that metric."""
    companions = _companions(trainer, objects)
    by_rank = channel.gather(tag, list(companions))
    states = {}
    for name in (name for name in by_rank[0] if all(name in names for names in by_rank)):
        try:
            with suppress(NoStateError):
                states[name] = _loadable(companions[name].state_dict(), name)
        except TypeError as error:
            warnings.warn(f"{name} is not saved, and will start afresh after a resume. {error}", stacklevel=1)
    return states


def _loadable(state: Any, name: str) -> Any:
    if place := payload.find_unloadable(state, (name,)):
        raise TypeError(f"It would not load because of {place}.")
    return state


def _companions(trainer: Run, objects: Mapping[str, Any]) -> dict[str, Any]:
    """By class and number, such as "Accuracy 1". Those in ``to_save`` are left out."""
    found = [each for run in trainer.evaluators for each in run.handlers if isinstance(each, EarlyStopping)]
    found += [each for each in trainer.handlers if isinstance(each, EarlyStopping) or _is_our_metric(each)]
    seen = {id(each) for _, each in payload.objects_in(objects)}
    counts: Counter[str] = Counter()
    named = {}
    for each in found:
        if id(each) not in seen:
            seen.add(id(each))
            counts[kind := type(each).__name__] += 1
            named[f"{kind} {counts[kind]}"] = each
    return named


def _is_our_metric(handler: Any) -> bool:
    # By its class, since one of ignite's metrics claims to have any attribute.
    return issubclass(type(handler), SavedWithRun) and handler._is_saved_with_run()


def _collect_results(trainer: Run) -> dict[str, Any]:
    """This rank's, as far as they are small and plain."""
    output = trainer.engine.state.output
    if isinstance(output, Mapping):
        output = _small_entries(output)
    metrics = [_small_entries(run.engine.state.metrics) for run in (trainer, *trainer.evaluators)]
    return {"output": output if _is_small(output) else None, "metrics": metrics}


def _small_entries(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in values.items() if _is_small({name: value})}


def _is_small(value: Any) -> bool:
    elements = 0
    for keys, leaf in leaves(value, is_leaf=lambda part: not isinstance(part, Mapping | list | tuple)):
        is_tensor = isinstance(leaf, torch.Tensor)
        is_plain = leaf is None or isinstance(leaf, str | int | float | np.integer | np.floating)
        elements += leaf.numel() if is_tensor else 1
        has_plain_keys = all(type(key) in (str, int) for key in keys)
        if not ((is_tensor or is_plain) and has_plain_keys and elements <= _MOST_ELEMENTS):
            return False
    return True
