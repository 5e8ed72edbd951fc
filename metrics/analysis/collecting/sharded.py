"""The part of an output that this rank counts, with its columns, where that output has DTensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....common.nested import leaves
from ....distributed.backends.torch.dtensors import is_dtensor
from ....distributed.data.repeats import current_repeats
from ....distributed.discovery import GroupLike
from ...core.own_samples import NOTHING, own_samples
from .routes import Delivery, Route


def own_part(output: Any, routes: Sequence[Route], group: GroupLike) -> Any:
    """With plain tensors, or `NOTHING`. All entries are cut alike, so transforms and columns still fit."""
    if current_repeats().is_here:
        return NOTHING
    if not (batches := dtensors_in(output)):
        return output
    # Transforms that make plain tensors themselves have decided who counts what.
    if not reaches_a_metric(output, routes):
        return output
    entries = _entries_of(output)
    # The first two entries decide.
    own = own_samples((batches[0], batches[:2][-1], *entries), group, lambda tensor: tensor.ndim > 0)
    if own is NOTHING:
        return own
    if isinstance(output, Mapping):
        return dict(zip(output, own[2:], strict=True))
    return getattr(output, "_make", type(output))(own[2:]) if isinstance(output, tuple | list) else own[2]


def dtensors_in(output: Any) -> list[Any]:
    """The entries that are batches."""
    return [entry for entry in _entries_of(output) if is_dtensor(entry) and entry.ndim]


def reaches_a_metric(output: Any, routes: Sequence[Route]) -> bool:
    """Whether a DTensor does."""
    delivery = Delivery(output)
    return any(is_dtensor(leaf) for route in routes for _, leaf in leaves(delivery.after(route)))


def _entries_of(output: Any) -> Sequence[Any]:
    if isinstance(output, tuple | list):
        return output
    return list(output.values()) if isinstance(output, Mapping) else [output]
