"""The means by which gradients are averaged. When that happens is decided in `models`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Embedding, EmbeddingBag, Module

Numbered = Mapping[Tensor, int]
"""Parameters, in one order on all ranks, each with a number that it keeps for good."""


class Averaging(NamedTuple):
    """What `parallelize` asks of a backend."""

    gather: Callable[[Any], list[Any]]
    reproducible: bool
    find_unused_parameters: bool


class Averager:
    """Averages through the exchange, in rank order. A rank that has no gradient counts as zero."""

    def __init__(self, averaging: Averaging) -> None:
        self._gather = averaging.gather

    def start(self, parameter: Tensor, number: int) -> None:
        """This gradient is ready, and may be sent while the backward pass goes on."""

    def end_backward(self) -> None:
        """The backward pass is over, and `finish` is about to follow."""

    def finish(self, parameters: Numbered) -> None:
        """Replaces each gradient by its mean over ranks. One that no rank has stays None."""
        by_rank = self._gather([_pack(parameter.grad) for parameter in parameters])
        for parameter, packed in zip(parameters, zip(*by_rank, strict=True), strict=True):
            if present := [_unpack(each, parameter.shape) for each in packed if each is not None]:
                parameter.grad = (_sum_in_order(present) / len(by_rank)).to(parameter.device)


class AllReduceAverager(Averager, ABC):
    """Averages with a backend's all-reduce, and through the exchange what that cannot take."""

    def finish(self, parameters: Numbered) -> None:
        held = [[_is_dense(each.grad), each.grad is not None] for each in parameters]
        counts = self._count(torch.tensor(held, dtype=torch.int32, device="cpu")).tolist()
        reduced, gathered = {}, {}
        for (parameter, number), (dense, present) in zip(parameters.items(), counts, strict=True):
            if dense and self._can_reduce(parameter):
                own = parameter.grad
                parameter.grad = torch.zeros_like(parameter) if own is None else own.to_dense()
                reduced[parameter] = number
            elif present:
                gathered[parameter] = number
        self._all_reduce(reduced)
        if gathered:
            super().finish(gathered)

    @abstractmethod
    def _count(self, flags: Tensor) -> Tensor:
        """The sum over ranks of a small table on the host."""

    @abstractmethod
    def _can_reduce(self, parameter: Tensor) -> bool: ...

    @abstractmethod
    def _all_reduce(self, parameters: Numbered) -> None:
        """Averages gradients that are dense on all ranks."""


def sparse_parameters(model: Module) -> set[Tensor]:
    """Those that are known to get sparse gradients."""
    tables = (part for part in model.modules() if isinstance(part, Embedding | EmbeddingBag) and part.sparse)
    return {parameter for table in tables for parameter in table.parameters(recurse=False)}


def gradients_of(parameters: Numbered) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse


def _pack(gradient: Tensor | None) -> Tensor | tuple[Tensor, Tensor] | None:
    if gradient is None:
        return None
    if not gradient.is_sparse:
        return gradient.cpu()
    rows = gradient.cpu().coalesce()
    return rows.indices(), rows.values()


def _unpack(packed: Tensor | tuple[Tensor, Tensor], shape: torch.Size) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    return torch.sparse_coo_tensor(*packed, shape, check_invariants=False, is_coalesced=True)


def _sum_in_order(gradients: Sequence[Tensor]) -> Tensor:
    """Sparse if all of them are."""
    if all(gradient.is_sparse for gradient in gradients):
        return reduce(lambda total, gradient: (total + gradient).coalesce(), gradients)
    return reduce(torch.add, (gradient.to_dense() for gradient in gradients))
