"""The part of an update that this rank counts, so that each sample counts once in the metric's group.

A DTensor is one batch for all ranks of its mesh. Each dimension of the mesh is one of two kinds:

- Its other ranks are outside the group. Then each needs all the samples, for a group of its own.
- They are all inside. Then each counts its rows if the rows are sharded, and otherwise the first counts all.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...common.nested import leaves, map_leaves
from ...distributed.backends.torch.dtensors import (
    gathered,
    is_dtensor,
    is_replicated,
    is_sharded_by_rows,
    local_part,
)
from ...distributed.backends.torch.meshes import Axis, axes_of, has_this_rank, ranks_of_mesh
from ...distributed.data.repeats import current_repeats
from ...distributed.discovery import GroupLike, job_ranks_of
from ...distributed.errors import name_ranks

NOTHING: Any = object()
"""This rank has nothing to count."""

PASS_PLAIN = (
    "Pass plain tensors, from to_local() or full_tensor(), and as group= the ranks whose samples differ."
)


def own_samples(output: Any, group: GroupLike, has_rows: Callable[[torch.Tensor], bool]) -> Any:
    """The output with plain tensors, or `NOTHING`. If it has DTensors, all ranks of their mesh must call it.

    ``has_rows`` tells whether the first dimension of a tensor is that of the samples.
    """
    if current_repeats().is_here:
        return NOTHING
    entries = _entries_of(output)
    if not any(map(_holds_dtensor, entries)):
        return output
    dtensors = [each for _, each in leaves(entries) if is_dtensor(each)]
    if not has_this_rank(mesh := _mesh_of(dtensors)):
        return NOTHING

    axes = axes_of(mesh)
    inside = _axes_inside(frozenset(job_ranks_of(group)), mesh, axes)
    are_batches = all(isinstance(each, torch.Tensor) for each in entries if _holds_dtensor(each))
    can_split = are_batches and all(map(has_rows, dtensors)) and len({t.shape[:1] for t in dtensors}) == 1
    by_rows = [axis for axis in inside if can_split and _rows_are_shared_out(dtensors, axis)]
    for index, axis in enumerate(axes):
        needs_all = index in inside or not all(is_replicated(each, index) for each in dtensors)
        if needs_all and index not in by_rows:
            _check_all_have_a_batch(axis)

    # A rank that counts nothing still takes part in the gathering.
    own = _own_rows(output, dtensors[0], by_rows, axes) if by_rows else map_leaves(_in_full, output)
    if not by_rows:
        _check_has_all_rows(entries)
    return own if all(axes[axis].place == 0 for axis in inside if axis not in by_rows) else NOTHING


def is_spread_over(output: Any, group: GroupLike) -> bool:
    """Whether it has a DTensor that another rank of the group has too."""
    dtensors = (
        each for _, each in leaves([*filter(_holds_dtensor, _entries_of(output))]) if is_dtensor(each)
    )
    return any(len(ranks_of_mesh(each.device_mesh) & set(job_ranks_of(group))) > 1 for each in dtensors)


def _entries_of(output: Any) -> Sequence[Any]:
    """Those that hold the samples. A DTensor among the extras says nothing of who has which."""
    if isinstance(output, tuple | list):
        return output[:2]
    if isinstance(output, Mapping):
        return [output[key] for key in ("y_pred", "y") if key in output]
    return [output]


def _holds_dtensor(entry: Any) -> bool:
    """A list is judged by its first item, since this runs at every update."""
    if isinstance(entry, tuple | list):
        return len(entry) > 0 and is_dtensor(entry[0])
    return any(map(is_dtensor, entry.values())) if isinstance(entry, dict) else is_dtensor(entry)


def _mesh_of(dtensors: Sequence[Any]) -> Any:
    mesh, *others = dict.fromkeys(each.device_mesh for each in dtensors)
    if others:
        raise ValueError(f"A metric's DTensors must be on one mesh, got {mesh} and {others[0]}. {PASS_PLAIN}")
    return mesh


def _axes_inside(members: frozenset[int], mesh: Any, axes: Sequence[Axis]) -> list[int]:
    inside = [index for index, axis in enumerate(axes) if len(axis.ranks) > 1 and axis.ranks <= members]
    if len(members & ranks_of_mesh(mesh)) != math.prod(len(axes[index].ranks) for index in inside):
        raise ValueError(
            f"The metric's group, {name_ranks(members)}, has only a part of a dimension of the DTensor's "
            f"mesh, {mesh}, so samples cannot be counted once. Pass a dimension of that mesh as group=."
        )
    return inside


def _rows_are_shared_out(dtensors: Sequence[Any], axis: int) -> bool:
    spread = [each for each in dtensors if not is_replicated(each, axis)]
    return bool(spread) and all(is_sharded_by_rows(each, axis) for each in spread)


def _check_all_have_a_batch(axis: Axis) -> None:
    if without := current_repeats().ranks & axis.ranks:
        raise ValueError(
            f"A metric is given a DTensor that spans {name_ranks(axis.ranks)}, but the data has run out on "
            f"{name_ranks(without)}. Let the step return each rank's own samples as plain tensors, "
            "from to_local()."
        )


def _check_has_all_rows(entries: Sequence[Any]) -> None:
    """A rank's own targets could be broadcast over the gathered predictions."""
    for batch in (each for each in entries if is_dtensor(each) and each.ndim):
        own = len(local_part(batch))
        if own != len(batch) and any(not is_dtensor(each) and _length_of(each) == own for each in entries):
            raise ValueError(
                f"This metric gathers all {len(batch)} rows of a DTensor, but the entry beside it has only "
                f"this rank's {own}. {PASS_PLAIN}"
            )


def _own_rows(output: Any, batch: Any, by_rows: Sequence[int], axes: Sequence[Axis]) -> Any:
    """Beside the DTensor ``batch``, a plain entry may have all the rows, or this rank's already."""
    rows = range(len(batch))
    for axis in (axes[index] for index in by_rows):
        # As torch.chunk does it.
        length = math.ceil(len(rows) / len(axis.ranks))
        rows = rows[axis.place * length :][:length]

    def own(entry: Any) -> Any:
        has_all_rows = _length_of(entry) == len(batch)
        if is_dtensor(entry) and has_all_rows and entry.device_mesh == batch.device_mesh:
            return gathered(entry, by_rows)
        entry = map_leaves(_in_full, entry)
        return entry[rows.start : rows.stop] if has_all_rows else entry

    return map_leaves(own, output, is_leaf=lambda part: part is not output)


def _length_of(entry: Any) -> int | None:
    return len(entry) if isinstance(entry, tuple | list) or getattr(entry, "ndim", 0) else None


def _in_full(value: Any) -> Any:
    return gathered(value) if is_dtensor(value) else value
