"""Which part of a DTensor a rank holds."""

from collections.abc import Sequence
from typing import Any

import torch

from .dtensors import is_dtensor


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where its local part lies in the whole."""
    return tuple(tensor.__create_chunk_list__()[0].offsets) if is_dtensor(tensor) else (0,) * tensor.ndim


def is_first_replica(dtensor: Any) -> bool:
    """Of the ranks of its mesh that hold the same part, just one is the first."""
    if (coordinate := dtensor.device_mesh.get_coordinate()) is None:
        return False
    places = zip(dtensor.placements, coordinate, strict=True)
    return not any(placement.is_replicate() and index for placement, index in places)


def empty_beside(dtensor: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A new DTensor that is sharded like that one, along the dimensions that are as long."""
    from torch.distributed.tensor import Replicate, empty

    if tuple(shape) == dtensor.shape and not any(each.is_partial() for each in dtensor.placements):
        return torch.empty_like(
            dtensor, dtype=dtype, device=dtensor.device_mesh.device_type if dtensor.is_meta else None
        )

    def fits(placement: Any) -> bool:
        dim = getattr(placement, "dim", None)
        return dim is not None and len(shape) == dtensor.ndim and shape[dim] == dtensor.shape[dim]

    placements = [each if fits(each) else Replicate() for each in dtensor.placements]
    return empty(tuple(shape), dtype=dtype, device_mesh=dtensor.device_mesh, placements=placements)
