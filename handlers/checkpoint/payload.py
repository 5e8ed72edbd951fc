"""The user's objects and their states, in ignite's layout."""

import copy
import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from torch.nn import Module
from torch.optim import Optimizer

from ...common.nested import Keys, children, is_plain_row, leaves, map_leaves, spell
from ...distributed.backends.torch import sharded_modules
from ...distributed.backends.torch.dtensors import is_distributed_tensor, is_dtensor, is_shard
from .wrappers import bare_state, load_bare_state

SELF_KEY = "checkpointer"


def objects_in(objects: Any) -> Iterator[tuple[Keys, Any]]:
    return leaves(objects, _has_state)


def find_trainer(objects: Mapping[str, Any]) -> Engine | None:
    """The only Engine among the objects, or else the one called "trainer"."""
    engines = {keys: each for keys, each in objects_in(objects) if isinstance(each, Engine)}
    return next(iter(engines.values())) if len(engines) == 1 else engines.get(("trainer",))


def is_loader(each: Any) -> bool:
    return isinstance(each, Iterable) and not isinstance(each, Module | Mapping | Metric)


def is_consolidated(each: Any) -> bool:
    """ZeroRedundancyOptimizer keeps a share of its state on each rank."""
    return hasattr(type(each), "consolidate_state_dict")


def check_objects(argument: str, objects: Any, method: str) -> None:
    if not isinstance(objects, Mapping):
        raise TypeError(f"{argument} must be a dict of objects by name, got {type(objects).__name__}")
    for place, each in objects_in(objects):
        if not hasattr(each, method):
            raise TypeError(f"{argument}{spell(place)} is a {type(each).__name__}, which has no {method}()")


def is_sharded(each: Any) -> bool:
    """Whether it is a model or an optimizer with DTensors."""
    if isinstance(each, Optimizer):
        return any(is_dtensor(tensor) for group in each.param_groups for tensor in group["params"])
    return isinstance(each, Module) and sharded_modules.is_sharded(each)


def any_sharded(objects: Mapping[str, Any]) -> bool:
    return any(is_sharded(each) for _, each in objects_in(objects))


def reshard(objects: Mapping[str, Any]) -> None:
    """A forward pass with no backward pass leaves whole tensors in the place of some parameters."""
    for model in (each for _, each in objects_in(objects) if isinstance(each, Module)):
        for part in sharded_modules.fully_sharded_parts(model):
            part.reshard()


def pinned(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The same objects, in dicts and lists that the user cannot change."""
    return map_leaves(lambda each: each, objects, is_leaf=_has_state, plain=True)


def name_of(objects: Mapping[str, Any]) -> str:
    return str(next(iter(objects))) if len(objects) == 1 else "checkpoint"


def collect(objects: Mapping[str, Any], writer: int, rank: int) -> dict[str, Any]:
    """The state of each object. Every rank calls it, since some objects merge the states of all."""

    def state_of(each: Any) -> Any:
        if isinstance(each, Module):
            return bare_state(each)
        if is_consolidated(each):
            each.consolidate_state_dict(to=writer)
            return each.state_dict() if rank == writer else {}
        return each.state_dict()

    states = map_leaves(state_of, objects, is_leaf=_has_state, plain=True)
    for place, leaf in leaves(states):
        if is_distributed_tensor(leaf) and not is_dtensor(leaf):
            raise TypeError(
                f"Checkpoint cannot save the {type(leaf).__name__} in to_save{spell(place)}. Shard the model "
                "with fully_shard, or give FSDP a device_mesh, so that its state holds DTensors."
            )
    return states


def lay_out(states: Mapping[str, Any], own_state: Any = None) -> Any:
    """What the file holds: a single object's state dict directly, or else a dict of them."""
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
    pairs = {place: (each, state_at(payload, place)) for place, each in objects_in(objects)}
    for place, (_, state) in pairs.items():
        if shard := next((inner for inner, value in leaves(state, keys=place) if is_shard(value)), None):
            raise ValueError(f"The checkpoint has only one rank's shard of {spell(shard)}, so it cannot load")
    return list(pairs.values())


def state_at(tree: Any, place: Keys) -> Any:
    for key in place:
        if key not in (keys := [each for each, _ in children(tree) or ()]):
            raise ValueError(f"The checkpoint has nothing at {spell(place)}. In its place it has {keys}.")
        tree = tree[key]
    return tree


def load(target: Any, state: Any, **options: Any) -> None:
    """``options`` are for models alone."""
    if isinstance(target, Module):
        load_bare_state(target, state, **options)
    else:
        target.load_state_dict(state)


def find_nan(objects: Mapping[str, Any], states: Mapping[str, Any]) -> str | None:
    """Where the first NaN is."""
    places = (find_nan_in(each, state_at(states, place), place) for place, each in objects_in(objects))
    return next(filter(None, places), None)


def find_nan_in(each: Any, state: Any, place: Keys) -> str | None:
    """Where the first NaN in one object's state is. A metric's state may hold NaN."""
    values = () if isinstance(each, Metric) else leaves(state, keys=place)
    return next((spell(inner) for inner, value in values if has_nan(value)), None)


def has_nan(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    if is_float and value.layout != torch.strided:
        value = (value.coalesce() if value.is_sparse else value).values()
    # The maximum is NaN if any value is, and unlike isnan() it needs no memory.
    if is_float and value.is_floating_point() and value.element_size() > 1 and value.numel():
        value = value.detach().amax()
    return is_float and bool(value.isnan().any())


def find_unloadable(state: Any, place: Keys = ()) -> str | None:
    """Where the first thing is that ``torch.load(weights_only=True)`` would refuse, and its type."""
    if _loads_safely(map_leaves(_unless_sure_to_load, state, is_leaf=is_plain_row)):
        return None
    inner = (find_unloadable(child, (*place, key)) for key, child in children(state) or ())
    kind = f"{type(state).__module__}.{type(state).__qualname__}"
    return next(filter(None, inner), f"{spell(place)}, a {kind}")


def _unless_sure_to_load(value: Any) -> Any:
    return None if type(value) is torch.Tensor or is_plain_row(value) else value


def _loads_safely(value: Any) -> bool:
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    try:
        torch.load(buffer, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


def _has_state(container: Any) -> bool:
    return hasattr(type(container), "state_dict")


def _without_self(payload: Any) -> Any:
    if isinstance(payload, dict) and SELF_KEY in payload:
        payload = copy.copy(payload)
        del payload[SELF_KEY]
    return payload
