"""What a checkpoint holds of a run beside ``to_save``. Files of version 1 have the keys of `NO_RECORD`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ....common.nested import leaves
from ....common.results import Slices
from ....distributed.backends.torch.dtensors import is_distributed_tensor
from ....distributed.exchange.channel import Channel
from ...engine.run import Run
from .attached import attached_to, capture_attached
from .data import capture_data
from .freezing import capture_frozen
from .gradients import capture_gradients
from .hyperparameters import capture_hyperparameters
from .next_step import capture_next_step
from .observer import Observer
from .own_states import capture_own_states
from .param_groups import capture_groups
from .rank_state import find_nan_in_buffers, gather_rank_states
from .rewind import fields_of
from .schedulers import capture_lambdas
from .stoppers import capture_stoppers, stoppers_of

NO_RECORD: Mapping[str, Any] = {"progress": None, "companions": {}, "results": [], "ranks": []}
"""Stands in for the record in a file of ignite's."""

_MOST_ELEMENTS = 1 << 16


def capture_record(
    trainer: Run,
    objects: Mapping[str, Any],
    states: Mapping[str, Any],
    channel: Channel,
    writer: int,
    tag: str,
) -> dict[str, Any]:
    """Every rank calls it, with its ``states`` of the objects. Only the writer's record is whole."""
    progress, observer = trainer.progress, Observer.of(trainer, objects)
    return {
        "progress": progress and fields_of(progress),
        "data": capture_data(trainer, objects, channel, writer, tag),
        "companions": capture_attached(attached_to(trainer, objects, stoppers_of(trainer)), channel, tag),
        "results": channel.gather(tag, _collect_results(trainer)),
        "ranks": gather_rank_states(objects, channel, writer, tag),
        "own_states": capture_own_states(objects, states, channel, writer, tag),
        "gradients": capture_gradients(objects, observer.optimizers, channel, writer, tag),
        "frozen": capture_frozen(objects, observer.script),
        "groups": capture_groups(objects, observer.script),
        "lambdas": capture_lambdas(objects),
        "hyperparameters": capture_hyperparameters(objects, observer.script),
        "stoppers": capture_stoppers(trainer, objects),
        "next_step": capture_next_step(trainer.engine, progress, observer),
    }


def find_nan_in_record(record: Mapping[str, Any] | None) -> str | None:
    """Gradients may have NaN: a GradScaler skips their step."""
    return None if record is None else find_nan_in_buffers(record["ranks"]) or record["own_states"]["nan"]


def find_unloadable_in_record(record: Mapping[str, Any] | None) -> str | None:
    return None if record is None else record["own_states"]["unloadable"]


def restore_results(trainer: Run, results: Mapping[str, Any]) -> None:
    """``state.output`` and ``state.metrics``, which handlers read before a resumed run has taken a step."""
    trainer.engine.state.output = results["output"]
    for run, metrics in zip((trainer, *trainer.evaluators), results["metrics"], strict=False):
        run.engine.state.metrics.update(metrics)


def _collect_results(trainer: Run) -> dict[str, Any]:
    """This rank's, as far as they are small and plain."""
    output = trainer.engine.state.output
    if isinstance(output, Mapping):
        output = _small_entries(output)
    metrics = [_small_entries(run.engine.state.metrics) for run in (trainer, *trainer.evaluators)]
    return {"output": output if _is_small(output) else None, "metrics": metrics}


def _small_entries(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in values.items() if _is_small({name: value})}


def _is_whole(part: Any) -> bool:
    """``torch.load`` would refuse a file with Slices in it."""
    return isinstance(part, Slices) or not isinstance(part, Mapping | list | tuple)


def _is_small(value: Any) -> bool:
    elements = 0
    for keys, leaf in leaves(value, is_leaf=_is_whole):
        if is_distributed_tensor(leaf):
            return False
        is_tensor = isinstance(leaf, torch.Tensor)
        is_plain = leaf is None or isinstance(leaf, str | int | float | np.integer | np.floating)
        elements += leaf.numel() if is_tensor else 1
        has_plain_keys = all(type(key) in (str, int) for key in keys)
        if not ((is_tensor or is_plain) and has_plain_keys and elements <= _MOST_ELEMENTS):
            return False
    return True
