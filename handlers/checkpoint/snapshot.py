"""What one rank writes of a save, taken from the objects at one step."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ...common.nested import is_plain_row, map_leaves, map_tensors
from ..engine.run import Run
from . import payload
from .host_copy import Buffers, Copier, once_each
from .layout import Layout
from .resume.record import capture_record, find_unloadable_in_record
from .series import Series
from .stores.sharded import Shard


@dataclass(frozen=True)
class SaveRequest:
    """What is to be saved. ``step``, ``score`` and ``sharded`` are the same on all ranks."""

    objects: Mapping[str, Any]
    trainer: Run | None
    step: float | None
    score: float | None
    include_self: bool
    job: str
    sharded: bool | None


class Snapshot(NamedTuple):
    """If it is sharded, it has a `Shard` for each tensor. A rank that writes nothing has no ``states``."""

    is_sharded: bool = False
    states: Any = None
    record: Any = None

    def own_values(self) -> Any:
        """The states, with what this rank holds of each tensor."""
        return map_leaves(lambda leaf: leaf.values if isinstance(leaf, Shard) else leaf, self.states)

    def find_unloadable(self) -> str | None:
        return payload.find_unloadable(self.own_values()) or find_unloadable_in_record(self.record)


def take_snapshot(series: Series, save: SaveRequest, buffers: Buffers | None) -> Snapshot:
    """Every rank calls it. Only with ``buffers`` is it a copy, which later steps do not change."""
    ranks, record = (series.channel, series.writer, series.tag), None
    states = payload.collect(save.objects, series.writer, series.channel.rank)
    layout = Layout(save.objects, states, *ranks)
    is_sharded = layout.has_dtensors if save.sharded is None else save.sharded
    if is_sharded:
        series.store_for_shards()
    if save.trainer is not None and series.store.can_resume:
        record = capture_record(save.trainer, save.objects, states, *ranks)
    if is_sharded:
        states = layout.cut(states, "to_save", with_ordinary=True)
        record = layout.cut(record, "run", with_ordinary=False)
    elif layout.has_dtensors:
        states, record = layout.gather((states, record))
    if not (is_sharded or series.is_writer):
        return Snapshot()
    snapshot = Snapshot(is_sharded, states, record)
    if buffers is None:
        return map_tensors(once_each(lambda tensor: tensor.cpu()), snapshot)
    # The user's own code may keep what it is given.
    with (buffers if series.store.is_plain_folder else Buffers()).copier() as copier:
        return map_leaves(partial(_copy, copier), snapshot, is_leaf=is_plain_row)


def _copy(copier: Copier, leaf: Any) -> Any:
    if isinstance(leaf, Shard):
        return leaf if leaf.values is None else replace(leaf, values=copier(leaf.values))
    if isinstance(leaf, torch.Tensor):
        return copier(leaf)
    return copy.copy(leaf) if is_plain_row(leaf) else copy.deepcopy(leaf)
