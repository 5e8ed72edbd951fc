"""The rows of DTensors that this rank reports.

Rows that are sharded over ranks of the handler's group stay where they are, since those ranks merge
anyway. All else is gathered. The choice follows from placements alone, so a mesh's ranks make the same one.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...distributed.backends.torch.dtensors import gathered, is_dtensor, is_replicated, is_sharded_by_rows
from ...distributed.backends.torch.meshes import axes_of, has_this_rank
from ...distributed.data.repeats import current_repeats
from ...distributed.discovery import GroupLike, job_ranks_of
from ...distributed.errors import name_ranks
from .values import label


class Shard(NamedTuple):
    """This rank's part of a batch with ``total`` rows."""

    total: int
    rows: range

    def of(self, values: Any) -> Any:
        """Beside a DTensor, plain values may have all the rows, or this rank's already."""
        has_all = getattr(values, "ndim", 1) and len(values) == self.total
        return values[self.rows.start : self.rows.stop] if has_all else values


def is_outside_mesh(columns: Mapping[str, Any]) -> bool:
    return any(is_dtensor(each) and not has_this_rank(each.device_mesh) for each in columns.values())


def without_dtensors(columns: Mapping[str, Any], group: GroupLike) -> tuple[dict[str, Any], Shard | None]:
    """The columns with plain tensors, and the shard, if some have only that."""
    dtensors = {name: each for name, each in columns.items() if is_dtensor(each)}
    kept = {name: _axes_to_keep(each, group) for name, each in dtensors.items()}
    shardings = {(each.device_mesh, kept[name], len(each)) for name, each in dtensors.items() if kept[name]}
    if len(shardings) != 1:
        kept = dict.fromkeys(dtensors, ())
    for name, each in dtensors.items():
        _check_can_gather(name, each, kept[name])
    plain = {name: gathered(each, kept[name]) for name, each in dtensors.items()}
    return {**columns, **plain}, _shard(*shardings.pop()) if len(shardings) == 1 else None


def _axes_to_keep(dtensor: Any, group: GroupLike) -> tuple[int, ...]:
    members = frozenset(job_ranks_of(group))
    return tuple(
        number
        for number, axis in enumerate(axes_of(dtensor.device_mesh))
        if len(axis.ranks) > 1 and axis.ranks <= members and is_sharded_by_rows(dtensor, number)
    )


def _check_can_gather(name: str, dtensor: Any, kept: tuple[int, ...]) -> None:
    for number, axis in enumerate(axes_of(dtensor.device_mesh)):
        run_out = current_repeats().ranks & axis.ranks
        if run_out and number not in kept and not is_replicated(dtensor, number):
            raise ValueError(
                f"{label(name)} is a DTensor that spans {name_ranks(axis.ranks)}, but the data has run out "
                f"on {name_ranks(run_out)}. Give each rank's own samples as a plain tensor, from to_local()."
            )


def _shard(mesh: Any, kept: tuple[int, ...], total: int) -> Shard:
    rows, axes = range(total), axes_of(mesh)
    for axis in (axes[number] for number in kept):
        # As torch.chunk does it.
        length = math.ceil(len(rows) / len(axis.ranks))
        rows = rows[axis.place * length :][:length]
    return Shard(total, rows)
