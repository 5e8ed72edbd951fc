"""The user's objects and their states, in ignite's layout."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from ignite.metrics import Metric
from torch.nn import Module

from ...distributed.backends.torch import is_distributed_tensor, is_shard
from .wrappers import bare_state, load_bare_state

SELF_KEY = "checkpointer"

Place = tuple[Any, ...]
"""The keys and indices that lead to something in nested dicts and lists."""


def leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if (children := _children(tree)) is None:
        yield place, tree
    for key, child in children or ():
        yield from leaves(child, (*place, key))


def check_objects(argument: str, objects: Any, method: str) -> None:
    if not isinstance(objects, Mapping):
        raise TypeError(f"{argument} must be a dict of objects by name, got {type(objects).__name__}")
    for place, each in leaves(objects):
        if not hasattr(each, method):
            raise TypeError(f"{argument}{_spell(place)} is a {type(each).__name__}, which has no {method}()")


def refuse_sharded(tree: Any) -> None:
    """Takes objects or their states. One rank writes, so a file would hold that rank's shards alone."""
    for place, each in leaves(tree):
        for tensor in each.parameters() if isinstance(each, Module) else [each]:
            if is_distributed_tensor(tensor):
                raise TypeError(
                    f"Checkpoint cannot save a sharded model, and to_save{_spell(place)} holds a "
                    f"{type(tensor).__name__}. Save it with torch.distributed.checkpoint."
                )


def name_of(objects: Mapping[str, Any]) -> str:
    return str(next(iter(objects))) if len(objects) == 1 else "checkpoint"


def collect(objects: Any, writer: int, rank: int) -> Any:
    """The state of each object. Every rank calls it, since some objects merge the states of all."""
    if (children := _children(objects)) is not None:
        states = {key: collect(child, writer, rank) for key, child in children}
        return states if isinstance(objects, Mapping) else list(states.values())
    if isinstance(objects, Module):
        return bare_state(objects)
    # ZeroRedundancyOptimizer keeps a share of its state on each rank.
    if hasattr(type(objects), "consolidate_state_dict"):
        objects.consolidate_state_dict(to=writer)
        return objects.state_dict() if rank == writer else {}
    return objects.state_dict()


def lay_out(states: Mapping[str, Any], own_state: Any = None) -> Any:
    """One object's state stands bare in the file."""
    payload = next(iter(states.values())) if len(states) == 1 else states
    if own_state is not None:
        payload = copy.copy(payload) if isinstance(payload, dict) else dict(states)
        payload[SELF_KEY] = own_state
    return payload


def pair_up(objects: Mapping[str, Any], payload: Any) -> list[tuple[Any, Any]]:
    """Each object with its state. It raises before anything is loaded if one has none."""
    if len(objects) == 1 and not (isinstance(payload, Mapping) and payload.keys() >= objects.keys()):
        payload = {next(iter(objects)): _without_self(payload)}
    elif len(objects) == 2 and SELF_KEY in objects and not payload.keys() >= objects.keys():
        payload = {**dict.fromkeys(objects, _without_self(payload)), SELF_KEY: payload.get(SELF_KEY)}
    pairs = {place: (each, _at(payload, place)) for place, each in leaves(objects)}
    for place, (_, state) in pairs.items():
        if shard := next((inner for inner, value in leaves(state, place) if is_shard(value)), None):
            raise ValueError(
                f"The checkpoint has only one rank's shard of {_spell(shard)}, so it cannot load"
            )
    return list(pairs.values())


def load(target: Any, state: Any, **options: Any) -> None:
    """``options`` are for models alone."""
    if isinstance(target, Module):
        load_bare_state(target, state, **options)
    else:
        target.load_state_dict(state)


def on_host(state: Any) -> Any:
    return _with_tensors(state, torch.Tensor.cpu)


def find_nan(objects: Mapping[str, Any], states: Mapping[str, Any]) -> str | None:
    """Where the first NaN is. A metric may hold one by right."""
    for place, each in leaves(objects):
        if not isinstance(each, Metric):
            for inner, value in leaves(_at(states, place), place):
                if has_nan(value):
                    return _spell(inner)
    return None


def has_nan(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    return is_float and bool(value.isnan().any())


def find_unloadable(state: Any, place: Place = ()) -> str | None:
    """Where the first thing is that ``torch.load(weights_only=True)`` would refuse, and its type."""
    if loads_safely(_with_tensors(state, lambda t: None if type(t) is torch.Tensor else t)):
        return None
    inner = (find_unloadable(child, (*place, key)) for key, child in _children(state) or ())
    kind = f"{type(state).__module__}.{type(state).__qualname__}"
    return next(filter(None, inner), f"{_spell(place)}, a {kind}")


def loads_safely(value: Any, **options: Any) -> bool:
    torch.save(value, buffer := io.BytesIO(), **options)
    buffer.seek(0)
    try:
        torch.load(buffer, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if hasattr(type(tree), "state_dict"):
        return None
    if isinstance(tree, Mapping):
        return list(tree.items())
    return list(enumerate(tree)) if isinstance(tree, list | tuple) else None


def _with_tensors(state: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(state, torch.Tensor):
        return change(state)
    if isinstance(state, dict):
        # A copy keeps the dict's type, and the attributes of a model's state.
        changed = copy.copy(state)
        for key, value in state.items():
            changed[key] = _with_tensors(value, change)
        return changed
    if type(state) in (list, tuple):
        return type(state)(_with_tensors(value, change) for value in state)
    return state


def _without_self(payload: Any) -> Any:
    if isinstance(payload, dict) and SELF_KEY in payload:
        payload = copy.copy(payload)
        del payload[SELF_KEY]
    return payload


def _at(tree: Any, place: Place) -> Any:
    for key in place:
        if key not in (keys := [each for each, _ in _children(tree) or ()]):
            raise ValueError(f"The checkpoint has nothing at {_spell(place)}. In its place it has {keys}.")
        tree = tree[key]
    return tree


def _spell(place: Place) -> str:
    return "".join(f"[{key!r}]" for key in place)
