"""The batch that a rank repeats once it has run out."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ...common.nested import map_leaves, walk
from ...distributed.data.evaluation import EvalLoader
from ...distributed.exchange.broadcast import broadcast
from ...distributed.exchange.channel import Channel

_DOING = "lending a batch in evaluate"
# These arrive on another rank as what they were.
_PLAIN = (dict, list, tuple, torch.Tensor, np.ndarray, bool, int, float, str, bytes, type(None))


class SpareBatch:
    """Its own first batch, or else another rank's. Steps get copies, since they may change their batch."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._kept: list[Any] = []

    def keep(self, batch: Any) -> None:
        self._kept = [map_leaves(_copy_of, batch)]

    def copy(self) -> Any:
        return map_leaves(_copy_of, self._kept[0])

    def borrow(self, channel: Channel, lender: int) -> None:
        """Every rank calls it, and those that have no batch get one."""
        offer = None
        if channel.rank == lender:
            odd = (type(each).__name__ for _, each, _ in walk(self._kept[0]) if not _is_plain(each))
            offer = next(odd, self._kept)
        offer = broadcast(channel, _DOING, offer, lender)
        if not self._kept:
            self._kept = self._load(unsendable=offer) if isinstance(offer, str) else offer
        # If a rank has found none, the others hear of it here, and not inside the model.
        channel.gather(_DOING)

    def _load(self, unsendable: str) -> list[Any]:
        if isinstance(self._loader, EvalLoader) and (batches := self._loader._spare_batches()):
            return batches
        raise TypeError(
            "This rank has no batch, but the sharded model needs it to take part. It cannot borrow one, "
            f"since a {unsendable} cannot be sent. Give every rank a batch, or make batches of tensors, "
            "numbers and strings in plain lists, tuples and dicts."
        )


def _is_plain(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not value.is_nested
    return type(value) in _PLAIN


def _copy_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):
        # Such as an open file.
        return value
