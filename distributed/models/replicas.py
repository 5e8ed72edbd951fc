"""Keeps the copies of a model alike while they are evaluated.

BatchNorm's statistics drift apart in training. DDP evens them out inside its forward pass, which
strands the other ranks if one of them has no batch.
"""

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..backends.torch import is_distributed_tensor
from ..exchange.channel import Channel
from ..exchange.wire import digest
from ..group import Group
from .agreement import copy_from_rank_zero
from .drift import sample_weights, warn_of_drift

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
def replicas_alike(given: Models, found: Models, group: Group) -> Iterator[None]:
    """Gives rank 0's buffers to the replicas, and keeps DDP from communicating.

    The replicas are the models from `parallelize`, those ``given``, and each DDP in those ``found``.
    Any other that is found may differ on purpose, so it gets a warning instead.
    """
    # Ranks collect garbage at different times, so a model is known by its place and may be gone.
    ours = {f"replica {i}": reference() for i, reference in enumerate(_replicas.get(group._channel, []))}
    replicas = {name: model for name, model in ours.items() if model is not None} | dict(given)
    replicas = _each_once(replicas | _ddps_in(found))
    if group.size > 1:
        others = {name: model for name, model in found.items() if model not in replicas.values()}
        own, foreign = _statistics_of(replicas), _statistics_of(others)
        outlines = {key: _outline(each) for key, each in (foreign | own).items()}
        samples = sample_weights({**found, **given}, (each for each in ours.values() if each is not None))
        by_rank = group._channel.gather(_DOING, (outlines, samples))
        _even_out(own, foreign, [each for each, _ in by_rank], group)
        warn_of_drift([each for _, each in by_rank])
    with ExitStack() as stack:
        for model in _each_once(_ddps_in(replicas)).values():
            stack.enter_context(_silent(model))
        yield


def _even_out(replicas: _Buffers, others: _Buffers, by_rank: Sequence[_Outlines], group: Group) -> None:
    buffers = others | replicas
    differing = [key for key in by_rank[0] if has_drifted([each.get(key) for each in by_rank])]
    if drifted := [replicas[key] for key in differing if key in replicas]:
        copy_from_rank_zero(drifted, group, _DOING)
    evened = set(map(id, drifted))
    if left := [key for key in differing if id(buffers[key]) not in evened]:
        model, buffer = left[0]
        warnings.warn(
            f"The evaluator's step refers to {model}, whose buffer {buffer} differs between ranks, so the "
            "result depends on which rank gets which sample. To evaluate with rank 0's buffers, pass that "
            "model as model= to evaluate or Validation.",
            stacklevel=1,
        )


def buffer_outlines(models: Models) -> _Outlines:
    return {key: _outline(each) for key, each in _statistics_of(models).items()}


def _outline(buffer: torch.Tensor) -> tuple[str, str]:
    return f"{buffer.dtype} {tuple(buffer.shape)}", digest(buffer)


def has_drifted(outlines: Sequence[tuple[str, str] | None]) -> bool:
    """A buffer that some rank lacks, or has in another shape, is a cache."""
    present = [each for each in outlines if each is not None]
    return len(present) == len(outlines) and len({form for form, _ in present}) == 1 and len(set(present)) > 1


def _statistics_of(models: Models) -> _Buffers:
    """The buffers that a model would save. The others are caches and constants."""
    return {
        (name, f"{path}.{key}".lstrip(".")): buffer
        for name, model in models.items()
        for path, part in model.named_modules()
        for key, buffer in part.named_buffers(recurse=False)
        if key not in part._non_persistent_buffers_set and _has_plain_values(buffer)
    }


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
