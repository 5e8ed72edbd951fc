"""Samples: the values themselves, for formulas that need them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch

from ..transfers import start_reading
from .base import Gathered
from .row_order import sorted_rows

_MOST_BYTES_ON_DEVICE = 1 << 24

_Columns = list[torch.Tensor]


class _Rows(TypedDict):
    columns: _Columns
    ordered: bool


@dataclass
class _Kept:
    """Pieces of the rows, from the oldest to the newest. They leave an accelerator without a wait."""

    ordered: bool
    on_host: list[_Columns] = field(default_factory=list)
    on_their_way: list[tuple[_Columns, Any]] = field(default_factory=list)
    """In pinned memory, each with the event of its arrival."""
    newest: list[_Columns] = field(default_factory=list)
    """Where the inputs were."""
    bytes_on_device: int = 0

    def add(self, piece: _Columns) -> None:
        self.newest.append(piece)
        self.bytes_on_device += sum(map(_bytes_on_device, piece))
        if self.bytes_on_device >= _MOST_BYTES_ON_DEVICE:
            self.send_to_host()

    def send_to_host(self) -> None:
        self.unpin(may_wait=False)
        self.on_their_way.append(
            start_reading(self.newest[0] if len(self.newest) == 1 else _joined(self.newest))
        )
        self.newest, self.bytes_on_device = [], 0

    def unpin(self, may_wait: bool) -> None:
        """Pinned memory is scarce, so a piece that has arrived makes room for the next."""
        while self.on_their_way and (may_wait or self.on_their_way[0][1].query()):
            piece, arrival = self.on_their_way.pop(0)
            arrival.synchronize()
            self.on_host.append([column.clone() for column in piece])

    def __getstate__(self) -> dict[str, Any]:
        # An event cannot be copied.
        self.unpin(may_wait=True)
        return vars(self)


class Samples(Gathered):
    """Keeps the rows of one or more tensors, for a formula that needs all samples, such as a median.

    The formula gets a tuple of tensors on the host, with the rows of all ranks. The rows are sorted by
    value, so their order does not depend on ranks or batches. Memory grows with the number of samples.

    Args:
        *columns: Tensors with equally many rows. The rows stay together when they are sorted.
        ordered: False skips the sort, for a formula that gives the same bits in any order.
    """

    def __init__(self, *columns: torch.Tensor, ordered: bool = True) -> None:
        self._columns, self._ordered = columns, ordered

    def add_to(self, state: _Kept | None) -> _Kept:
        state = state or _Kept(self._ordered)
        # A view would keep alive the whole of a larger tensor.
        state.add([column.clone(memory_format=torch.contiguous_format) for column in self._columns])
        return state

    @staticmethod
    def export(state: _Kept) -> _Rows:
        state.unpin(may_wait=True)
        newest = [[column.cpu() for column in _joined(state.newest)]] if state.newest else []
        columns = _joined(state.on_host + newest) if state.on_host else newest[0]
        return {"columns": columns, "ordered": state.ordered}

    @staticmethod
    def merge(parts: Sequence[_Rows]) -> _Rows:
        return {"columns": _joined([part["columns"] for part in parts]), "ordered": parts[0]["ordered"]}

    @staticmethod
    def value(merged: _Rows) -> tuple[torch.Tensor, ...]:
        return sorted_rows(merged["columns"]) if merged["ordered"] else tuple(merged["columns"])


def _bytes_on_device(column: torch.Tensor) -> int:
    return 0 if column.is_cpu or column.is_meta else column.nbytes


def _joined(pieces: Sequence[_Columns]) -> _Columns:
    return [torch.cat(parts) for parts in zip(*pieces, strict=True)]
