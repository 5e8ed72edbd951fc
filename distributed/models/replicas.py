"""Keeps the copies of a model alike while they are evaluated.

BatchNorm's statistics drift apart in training. DDP evens them out inside its forward pass, which
strands the other ranks if one of them has no batch.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ..exchange.channel import Channel
from ..group import Group

_replicas: "weakref.WeakKeyDictionary[Channel, list[weakref.ref[Module]]]" = weakref.WeakKeyDictionary()


def register_replica(model: Module, channel: Channel) -> None:
    _replicas.setdefault(channel, []).append(weakref.ref(model))


def copy_from_rank_zero(tensors: Sequence[torch.Tensor], group: Group) -> None:
    if group.size > 1:
        _overwrite(
            tensors, group.broadcast([tensor.cpu() for tensor in tensors] if group.rank == 0 else None)
        )


@contextmanager
def replicas_alike(others: Iterable[Module], group: Group) -> Iterator[None]:
    """Gives rank 0's buffers to the models from `parallelize`, and to ``others``, and silences DDP."""
    # Ranks collect garbage at different times, so a model is known by its place and may be gone.
    models = {f"ours {i}": reference() for i, reference in enumerate(_replicas.get(group._channel, []))}
    models |= {f"other {i}": model for i, model in enumerate(others) if model not in models.values()}
    buffers = {name: list(model.buffers()) for name, model in models.items() if model is not None}
    if group.size > 1:
        own = {name: [buffer.cpu() for buffer in each] for name, each in buffers.items() if group.rank == 0}
        for name, values in group.broadcast(own).items():
            if name in buffers:
                _overwrite(buffers[name], values)

    with ExitStack() as stack:
        for model in [model for model in models.values() if model is not None]:
            for part in model.modules():
                if isinstance(part, DistributedDataParallel):
                    stack.enter_context(_silent(part))
        yield


def _overwrite(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    with torch.no_grad():
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value)


@contextmanager
def _silent(model: DistributedDataParallel) -> Iterator[None]:
    was_due, model.require_forward_param_sync = model.require_forward_param_sync, False
    try:
        with model.no_sync():
            yield
    finally:
        model.require_forward_param_sync = was_due
