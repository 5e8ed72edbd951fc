"""The two ways to have something alike on all ranks: check it, or copy it from rank 0."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import MismatchError, table_by_rank
from ..exchange.broadcast import broadcast
from ..exchange.wire import digest
from ..group import Group


def check_alike(facts: Mapping[str, str], group: Group, doing: str, cure: str) -> None:
    """Raises on all ranks, and names the first fact in which they differ."""
    gather = group._channel.gather
    if group.size == 1 or len(set(gather(doing, digest(facts)))) == 1:
        return
    by_rank = gather(doing, facts)
    for name in dict.fromkeys(name for each in by_rank for name in each):
        claims = {rank: each.get(name, "none") for rank, each in enumerate(by_rank)}
        if len(set(claims.values())) > 1:
            raise MismatchError(
                f"The ranks disagree about {name}, in {doing}:{table_by_rank(claims)}\n{cure}"
            )


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def copy_from_rank_zero(tensors: Sequence[torch.Tensor], group: Group, doing: str) -> None:
    if group.size > 1 and tensors:
        values = broadcast(
            group._channel, doing, [tensor.cpu() for tensor in tensors] if group.rank == 0 else None
        )
        with torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(laid_out(value, layout_of(tensor)))


def layout_of(value: Any) -> int | None:
    """The number of sparse dimensions of a sparse tensor, which arrives dense on other ranks."""
    return value.sparse_dim() if isinstance(value, torch.Tensor) and value.is_sparse else None


def laid_out(value: Any, layout: int | None) -> Any:
    return value if layout is None else value.to_sparse(layout)
