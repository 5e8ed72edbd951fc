"""Keeps the copies of a model alike while they are evaluated.

BatchNorm's statistics drift apart in training. DDP evens them out inside its forward pass, which
strands the other ranks if one of them has no batch.
"""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..backends.torch.dtensors import is_distributed_tensor
from ..exchange.broadcast import broadcast
from ..exchange.channel import Channel
from ..exchange.wire import digest
from ..group import Group
from .drift import sample_weights, warn_of_drift
from .sharded import ShardedModels

Models = Mapping[str, Module]
"""By names that are the same on all ranks."""

AnyModule = TypeVar("AnyModule", bound=Module)
_Buffers = dict[tuple[str, str], torch.Tensor]
_Outlines = dict[tuple[str, str], tuple[str, str]]

_DOING = "the start of evaluate"
_replicas: "weakref.WeakKeyDictionary[Channel, list[weakref.ref[Module]]]" = weakref.WeakKeyDictionary()


def register_replica(model: Module, channel: Channel) -> None:
    _replicas.setdefault(channel, []).append(weakref.ref(model))


def count_replicas(channel: Channel) -> int:
    return len(_replicas.get(channel, []))


def has_replicas(channel: Channel) -> bool:
    return any(reference() is not None for reference in _replicas.get(channel, []))


@contextmanager
def replicas_alike(given: Models, found: Models, sharded: ShardedModels, group: Group) -> Iterator[None]:
    """Gives rank 0's buffers to the replicas, and keeps DDP from communicating.

    The replicas are the models from `parallelize`, those ``given``, the ``sharded`` ones, and each DDP in
    those ``found``. Any other that is found may differ on purpose, so it gets a warning instead.
    Nothing evens out a sharded model's buffers in training, so each rank gets its own back afterwards.
    """
    # Ranks collect garbage at different times, so a model is known by its place and may be gone.
    ours = {f"replica {i}": reference() for i, reference in enumerate(_replicas.get(group._channel, []))}
    replicas = {name: model for name, model in ours.items() if model is not None} | dict(given)
    found_sharded = {name: model for name, model in found.items() if model in sharded.models}
    replicas, displaced = _each_once(replicas | found_sharded | _ddps_in(found)), []
    if group.size > 1:
        others = {name: model for name, model in found.items() if model not in replicas.values()}
        own, foreign = _statistics_of(replicas), _statistics_of(others)
        outlines = {key: _outline(each) for key, each in (foreign | own).items()}
        samples = sample_weights({**found, **given}, (each for each in ours.values() if each is not None))
        by_rank = group._channel.gather(_DOING, (outlines, samples, sharded.part))
        all_outlines, all_samples, parts = zip(*by_rank, strict=True)
        # With tensor parallelism, a buffer may be about its rank's own features.
        for part in dict.fromkeys(parts):
            peers = {rank: each for rank, each in enumerate(all_outlines) if parts[rank] == part}
            displaced += _even_out(own, foreign, peers, group)
        warn_of_drift(all_samples)
    lent_to = {id(buffer) for model in sharded.models for buffer in model.buffers()}
    with ExitStack() as stack:
        stack.callback(_give_back, [each for each in displaced if id(each.buffer) in lent_to])
        for model in _each_once(_ddps_in(replicas)).values():
            stack.enter_context(_silent(model))
        yield


@contextmanager
def buffers_kept(models: Iterable[Module]) -> Iterator[None]:
    """After the block their statistics are as before it."""
    owners = dict.fromkeys(part for model in models for part in model.modules())
    before = [(owner, name, each, each.clone()) for owner in owners for name, each in _own_statistics(owner)]
    try:
        yield
    finally:
        for owner, name, buffer, value in before:
            setattr(owner, name, _overwrite(buffer, value))


class _Displaced(NamedTuple):
    buffer: torch.Tensor
    own: torch.Tensor
    received: torch.Tensor


def _give_back(displaced: Iterable[_Displaced]) -> None:
    """A buffer that the evaluation has changed, as when it calibrates BatchNorm, stays."""
    for buffer, own, received in displaced:
        if digest(buffer.cpu()) == digest(received):
            _overwrite(buffer, own)


def _overwrite(buffer: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
        return buffer.copy_(value)


def _even_out(
    replicas: _Buffers, others: _Buffers, peers: Mapping[int, _Outlines], group: Group
) -> list[_Displaced]:
    """Gives the buffers of the first of these ranks to the rest. All ranks of the group call it."""
    buffers, first, displaced = others | replicas, min(peers), []
    differing = [key for key in peers[first] if has_drifted([each.get(key) for each in peers.values()])]
    if drifted := [replicas[key] for key in differing if key in replicas]:
        offer = [each.cpu() for each in drifted] if group.rank == first else None
        values = broadcast(group._channel, _DOING, offer, first)
        if group.rank in peers:
            displaced = [_Displaced(b, b.clone(), value) for b, value in zip(drifted, values, strict=True)]
        for buffer, _, value in displaced:
            _overwrite(buffer, value)
    evened = set(map(id, drifted))
    if left := [key for key in differing if id(buffers[key]) not in evened]:
        model, buffer = left[0]
        warnings.warn(
            f"The evaluator's step refers to {model}, whose buffer {buffer} differs between ranks, so the "
            "result depends on which rank gets which sample. To evaluate with rank 0's buffers, pass that "
            "model as model= to evaluate or Validation.",
            stacklevel=1,
        )
    return displaced


def buffer_outlines(models: Models) -> _Outlines:
    return {key: _outline(each) for key, each in _statistics_of(models).items()}


def _outline(buffer: torch.Tensor) -> tuple[str, str]:
    return f"{buffer.dtype} {tuple(buffer.shape)}", digest(buffer)


def has_drifted(outlines: Sequence[tuple[str, str] | None]) -> bool:
    """A buffer that some rank lacks, or has in another shape, is a cache."""
    present = [each for each in outlines if each is not None]
    return len(present) == len(outlines) and len({form for form, _ in present}) == 1 and len(set(present)) > 1


def _statistics_of(models: Models) -> _Buffers:
    return {
        (name, f"{path}.{key}".lstrip(".")): buffer
        for name, model in models.items()
        for path, part in model.named_modules()
        for key, buffer in _own_statistics(part)
    }


def _own_statistics(module: Module) -> list[tuple[str, torch.Tensor]]:
    """The buffers that it would save. The others are caches and constants."""
    named, caches = module.named_buffers(recurse=False), module._non_persistent_buffers_set
    return [(name, buffer) for name, buffer in named if name not in caches and _has_plain_values(buffer)]


def _has_plain_values(buffer: torch.Tensor) -> bool:
    is_special = is_lazy(buffer) or buffer.is_meta or buffer.is_quantized or is_distributed_tensor(buffer)
    return not is_special and buffer.layout == torch.strided


def _ddps_in(models: Models) -> dict[str, DistributedDataParallel]:
    return {
        f"{name}.{path}".rstrip("."): part
        for name, model in models.items()
        for path, part in model.named_modules()
        if isinstance(part, DistributedDataParallel)
    }


def _each_once(models: Mapping[str, AnyModule]) -> dict[str, AnyModule]:
    first_names = {id(model): name for name, model in reversed(list(models.items()))}
    return {name: model for name, model in models.items() if first_names[id(model)] == name}


class _IdleReducer:
    """With gradients on, DDP's forward pass after its first step agrees on new buckets. That can wait."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return (lambda: False) if name == "_rebuild_buckets" else getattr(self._reducer, name)


@contextmanager
def _silent(model: DistributedDataParallel) -> Iterator[None]:
    before = {"require_forward_param_sync": model.require_forward_param_sync, "reducer": model.reducer}
    vars(model).update(require_forward_param_sync=False, reducer=_IdleReducer(model.reducer))
    try:
        with model.no_sync():
            yield
    finally:
        vars(model).update(before)
