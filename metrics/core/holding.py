"""The ways in which a feed keeps batches until it folds them. The caller may change its tensors meanwhile."""

from collections.abc import Iterable, Sequence
from ctypes import string_at
from dataclasses import dataclass
from typing import Any

import torch

from ..transfers import borrowed
from .numbers import columns_of

WITHOUT_FLOAT64 = ("xla", "mps")

_MOST_BATCHES = 256
_MOST_ROWS_OF_NUMBERS = 4096
_MOST_BYTES = 1 << 20
# Folding means a transfer to the host there, so it should be rare even for large batches.
_MOST_BYTES_WITHOUT_FLOAT64 = 1 << 28
# On the host, holding a batch costs two copies of it, which a fold that so few share does not repay.
_FEWEST_BATCHES = 6
_MOST_BYTES_AS_BYTES = 1 << 14
_KNOWN_TO_NUMPY = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.half, torch.float, torch.double}


@dataclass(frozen=True)
class Holding:
    """Keeps copies of the tensors. Batches can be held together if their holdings are equal."""

    rows: tuple[tuple[torch.Size, torch.dtype, torch.device], ...] = ()
    """The form of a row of each tensor."""

    def keep(self, batch: Any) -> Any:
        return [(tensor.detach() if tensor.requires_grad else tensor).clone() for tensor in batch]

    def columns(self, kept: Sequence[Any]) -> Iterable[torch.Tensor]:
        """All the rows of each tensor."""
        if not kept[0][0].is_cpu and kept[0][0].device.type in WITHOUT_FLOAT64:
            # The fold's inference mode is for the host. A lazy device need not support it.
            with torch.inference_mode(False):
                kept = [[tensor.cpu() for tensor in tensors] for tensors in kept]
        return kept[0] if len(kept) == 1 else map(torch.cat, zip(*kept, strict=True))


class _AsBytes(Holding):
    """For small tensors on the host, whose bytes are copied and joined much sooner than they are."""

    def keep(self, batch: Any) -> Any:
        # Not by numpy(), after which the caller's tensor could never be resized.
        return [string_at(each.data_ptr(), each.nbytes) for each in map(_as_in_memory, batch)]

    def columns(self, kept: Sequence[Any]) -> Iterable[torch.Tensor]:
        return [
            torch.frombuffer(bytearray().join(parts), dtype=dtype).view(-1, *shape)
            for parts, (shape, dtype, _) in zip(zip(*kept, strict=True), self.rows, strict=True)
        ]


class _AsNumbers(Holding):
    def keep(self, batch: Any) -> Any:
        return batch

    def columns(self, kept: Sequence[Any]) -> Iterable[torch.Tensor]:
        return columns_of(kept)


class _NotAtAll(Holding):
    """A batch that is folded at once needs no copy."""

    def keep(self, batch: Any) -> Any:
        return [*map(borrowed, batch)]


def holding_for(
    tensors: Sequence[torch.Tensor], are_numbers: bool, can_wait: bool, in_use: Holding | None
) -> tuple[Holding, int]:
    """How to hold batches like this one, and how many of them."""
    rows = tuple((tensor.shape[1:], tensor.dtype, tensor.device) for tensor in tensors)
    if are_numbers:
        return _AsNumbers(rows), _MOST_ROWS_OF_NUMBERS if can_wait else 1
    size, is_on_host = max(sum(tensor.nbytes for tensor in tensors), 1), tensors[0].is_cpu
    is_read_to_fold = not is_on_host and tensors[0].device.type in WITHOUT_FLOAT64
    count = min((_MOST_BYTES_WITHOUT_FLOAT64 if is_read_to_fold else _MOST_BYTES) // size, _MOST_BATCHES)
    if not can_wait or count < (_FEWEST_BATCHES if is_on_host else 2):
        return _NotAtAll(rows), 1
    # Batches that differ only in their size should share a fold.
    if in_use is not None and in_use.rows == rows and type(in_use) in (Holding, _AsBytes):
        return in_use, count
    as_bytes = size <= _MOST_BYTES_AS_BYTES and all(map(_can_be_bytes, tensors))
    return (_AsBytes if as_bytes else Holding)(rows), count


def _as_in_memory(tensor: torch.Tensor) -> torch.Tensor:
    is_as_in_memory = tensor.is_contiguous() and not tensor.is_neg()
    return tensor if is_as_in_memory else tensor.detach().clone(memory_format=torch.contiguous_format)


def _can_be_bytes(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype in _KNOWN_TO_NUMPY
    return is_plain and tensor.ndim > 0 and tensor.numel() > 0
