"""What instep needs to know of a DeviceMesh. Ranks are numbered as in the whole job."""

from typing import Any, NamedTuple

import torch.distributed as dist


class Axis(NamedTuple):
    """One dimension of a mesh, as this rank sees it.

    Attributes:
        group: The process group of the ranks that differ from this one in that dimension alone.
        place: This rank's coordinate.
    """

    group: Any
    ranks: frozenset[int]
    place: int


def is_mesh(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.DeviceMesh)


def has_this_rank(mesh: Any) -> bool:
    return mesh.get_coordinate() is not None


def ranks_of_mesh(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def axes_of(mesh: Any) -> list[Axis]:
    return [
        Axis(group, frozenset(dist.get_process_group_ranks(group)), place)
        for group, place in zip(mesh.get_all_groups(), mesh.get_coordinate(), strict=True)
    ]


def group_of_mesh(mesh: Any) -> Any:
    if mesh.ndim != 1:
        names = mesh.mesh_dim_names
        pick = f"mesh[{names[0]!r}]" if names else "mesh.get_group(0)"
        raise ValueError(
            f"group takes a mesh of one dimension, but this has {mesh.ndim}. Pick the one whose ranks get "
            f"different samples, such as {pick}. If all ranks get different samples, leave group out."
        )
    if not has_this_rank(mesh):
        raise ValueError(f"Rank {dist.get_rank()} is not in the mesh that it was given")
    return mesh.get_group()
