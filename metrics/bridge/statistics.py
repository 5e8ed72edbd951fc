"""The statistics that the states of torchmetrics need beyond instep's own."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from ...common.nested import map_tensors
from ...distributed.exchange.wire import digest
from ..statistics import Count
from ..statistics.base import Gathered
from ..statistics.keys import stored_by_name


class IntegerSum(Count):
    """Adds in place, since a confusion matrix may take many megabytes."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._part = rows.sum(0) if len(rows) > 1 else rows[0]

    def add_to(self, state: Any) -> torch.Tensor:
        return self._part.to(torch.int64, copy=True) if state is None else state.add_(self._part)


class _Elementwise(Gathered):
    """One tensor, into which others of its shape are combined."""

    def __init__(self, part: torch.Tensor) -> None:
        self._part = part

    def add_to(self, state: torch.Tensor | None) -> torch.Tensor:
        return self._part if state is None else self.merge([state, self._part])

    @staticmethod
    def export(state: torch.Tensor) -> torch.Tensor:
        return state.cpu()

    @staticmethod
    def value(merged: torch.Tensor) -> torch.Tensor:
        return merged


@stored_by_name
class RoundedSum(_Elementwise):
    """A sum in float64. Every rank adds the ranks' sums in one order, so all get one value."""

    def add_to(self, state: torch.Tensor | None) -> torch.Tensor:
        return self._part.to(torch.float64, copy=True) if state is None else state.add_(self._part)

    @staticmethod
    def export(state: torch.Tensor) -> torch.Tensor:
        return state.to("cpu", copy=True)

    @staticmethod
    def merge(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return reduce(torch.add, parts)


@stored_by_name
class Highest(_Elementwise):
    """Unlike `Max` it keeps the dtype, and so all digits of an int64."""

    @staticmethod
    def merge(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return reduce(torch.maximum, parts)


@stored_by_name
class Lowest(_Elementwise):
    @staticmethod
    def merge(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return reduce(torch.minimum, parts)


@stored_by_name
class Variants(Gathered):
    """Values that should all be equal. The formula gets the one, or two that differ."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def add_to(self, state: list[Any] | None) -> list[Any]:
        return self.merge([state or [], self._values])

    @staticmethod
    def export(state: list[Any]) -> list[Any]:
        return map_tensors(torch.Tensor.cpu, state)

    @staticmethod
    def merge(parts: Sequence[Sequence[Any]]) -> list[Any]:
        values = {id(value): value for part in parts for value in part}.values()
        by_digest = {digest(map_tensors(torch.Tensor.cpu, value)): value for value in values}
        return [by_digest[key] for key in sorted(by_digest)[:2]]

    @staticmethod
    def value(merged: list[Any]) -> list[Any]:
        return merged
