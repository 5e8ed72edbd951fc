"""Saves, loads and merges the attributes that a class lists in ``_state_dict_all_req_keys``."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

import torch
from ignite.metrics import Metric as IgniteMetric

from ...common.nested import Keys, leaves, map_leaves, map_tensors, spell
from ...distributed.discovery import channel_of
from ...distributed.exchange.wire import digest
from .identity import gather_under_tag
from .ignite_style import declared_operations, forget_result, placed_like, total_of, value_of
from .saving import IGNITE_KEY

_VERSION = 1

Change = Callable[[], Any]
"""Does what has been checked. So a load or a merge that is refused leaves everything as it was."""


def save(metric: Any) -> dict[str, Any]:
    """Every rank calls it, and gets the attributes of all. Metrics among them save themselves."""
    channel, tag = channel_of(metric._group), metric._tag("state_dict of the attributes")
    with channel.guard(tag):
        own = _attributes(metric)
        metrics = {place: each.state_dict() for place, each in _metrics_by_place(own).items()}
        plain = map_leaves(_as_saved, {name: _unboxed(value) for name, value in own.items()})
        off_host = [keys[0] for keys, each in leaves(own) if torch.is_tensor(each) and not each.is_cpu]
    by_rank, names_by_rank = zip(*gather_under_tag(channel, tag, (plain, sorted(set(off_host)))), strict=True)
    on_accelerator = sorted(set().union(*names_by_rank))
    return {"version": _VERSION, "ranks": list(by_rank), "metrics": metrics, "on_accelerator": on_accelerator}


def from_ignite(metric: Any, by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What `save` would have given, from the state of this metric on ignite's base."""
    listed = {name: vars(metric).get(name) for name in metric._listed_attributes() if name in by_rank[0]}
    metrics = {spell(keys): ignites_state_at(keys, by_rank) for keys, _ in metrics_in(listed)}
    # The lists of a subclass of one of ours may name attributes that only ignite's class has.
    names = listed.keys() & _attributes(metric).keys()
    ranks = [{name: each[name] for name in names} for each in by_rank]
    return {"version": _VERSION, "ranks": ranks, "metrics": metrics, "on_accelerator": []}


def ignites_state_at(keys: Keys, by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The state of a metric inside another."""
    try:
        return {IGNITE_KEY: [reduce(getitem, keys, each) for each in by_rank]}
    except (LookupError, TypeError):
        raise ValueError(f"The state that ignite saved has no metric at {spell(keys)}") from None


def prepare_load(metric: Any, saved: Mapping[str, Any] | None) -> Change:
    kind, current = type(metric).__name__, _attributes(metric, may_lack_any=True)
    if saved is None:
        if current:
            warnings.warn(f"The saved {kind} lacks {list(current)}, which stay as they are", stacklevel=1)
        return lambda: None
    if saved["version"] != _VERSION:
        raise ValueError(f"These attributes have version {saved['version']}. Upgrade instep to load them.")
    names = [name for name in metric._listed_attributes() if any(name in each for each in saved["ranks"])]
    required = metric._listed_attributes() if metric._keeps_state_itself() else current
    if missing := [name for name in required if name not in names]:
        raise ValueError(f"The saved {kind} lacks {missing}. It has {list(saved['ranks'][0])}.")
    inner = _metrics_by_place(current)
    if inner.keys() != saved["metrics"].keys():
        raise ValueError(
            f"The saved {kind} had metrics at {list(saved['metrics'])}, but this has them at {list(inner)}"
        )
    values = {}
    for name, share in _shares(metric, names, saved["ranks"]).items():
        device = channel_of(metric._group).backend.device if name in saved["on_accelerator"] else None
        values[name] = _restored(current.get(name), share, device or metric._device)

    def load() -> None:
        for place, each in inner.items():
            each.load_state_dict(saved["metrics"][place])
        _set(metric, values)

    return load


def prepare_merge(metric: Any, other: Any) -> tuple[Change, list[tuple[Any, Any]]]:
    """Also returns the metrics among the attributes, each with the other's."""
    operations, totals, pairs = declared_operations(metric), {}, []
    for name in dict.fromkeys([*operations, *_attributes(metric), *_attributes(other)]):
        own, theirs = value_of(metric, name), value_of(other, name)
        inner, their_inner = _metrics_by_place(own), _metrics_by_place(theirs)
        if name in operations:
            totals[name] = placed_like(own, total_of(name, [own, theirs], operations[name]), metric)
        elif inner.keys() == their_inner.keys() and _are_settings(map_leaves(_as_saved, [own, theirs])):
            pairs += [(each, their_inner[place]) for place, each in inner.items()]
        else:
            raise TypeError(f"{type(metric).__name__} cannot merge {name}: no sync_all_reduce says how")
    if metric._keeps_state_itself():
        for name in vars(other).keys() - {*operations, *metric._listed_attributes(), "_result"}:
            if _holds_other_data(vars(metric).get(name), vars(other)[name]):
                raise TypeError(f"{type(metric).__name__} cannot merge {name}: no sync_all_reduce says how")
    if metric._keeps_state_itself() and not (totals or pairs):
        raise TypeError(f"{type(metric).__name__} has neither terms nor sync_all_reduce, so it cannot merge")
    return lambda: _set(metric, totals), pairs


def metrics_in(tree: Any) -> list[tuple[Keys, Any]]:
    return [(keys, each) for keys, each in leaves(tree) if isinstance(each, IgniteMetric)]


def _metrics_by_place(tree: Any) -> dict[str, Any]:
    """Sorted, since ranks may have filled a dict in different orders."""
    by_place = {spell(keys): each for keys, each in metrics_in(tree)}
    return {place: by_place[place] for place in sorted(by_place)}


def _attributes(metric: Any, may_lack_any: bool = False) -> dict[str, Any]:
    """A subclass of one of ours may list the attributes of ignite's class too, which ours lacks."""
    needs_all = metric._keeps_state_itself() and not may_lack_any
    return {
        name: value_of(metric, name)
        for name in metric._listed_attributes()
        if needs_all or name in vars(metric)
    }


def _set(metric: Any, values: Mapping[str, Any]) -> None:
    if values:
        forget_result(metric)
    for name, value in values.items():
        setattr(metric, name, value)


def _shares(metric: Any, names: Sequence[str], by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """This rank's part of the saved attributes."""
    channel = channel_of(metric._group)
    if len(by_rank) == channel.size:
        return {name: value for name, value in by_rank[channel.rank].items() if name in names}
    shares, operations = {}, declared_operations(metric)
    for name in names:
        values = [each[name] for each in by_rank if name in each]
        if name in operations:
            shares[name] = _share_of(total_of(name, values, operations[name]), operations[name], channel.rank)
            continue
        if not _are_settings(values):
            problem = (
                f"{type(metric).__name__} was saved on {len(by_rank)} ranks and is loaded on {channel.size}, "
                f"and no sync_all_reduce says how to combine {name}."
            )
            if len(set(map(digest, values))) > 1:
                raise ValueError(f"{problem} Name it there, or load it on as many ranks as saved it.")
            warnings.warn(f"{problem} Each rank takes all of it, which is wrong if it adds up.", stacklevel=1)
        shares[name] = values[0]
    return shares


def _share_of(total: Any, how: str, rank: int) -> Any:
    """Rank 0 takes it all, and the others what leaves it as it is."""
    if rank == 0 or how in ("min", "max"):
        return total
    neutral = int(how == "prod")
    return torch.full_like(total, neutral) if isinstance(total, torch.Tensor) else type(total)(neutral)


def _are_settings(values: Sequence[Any]) -> bool:
    """Equal on all sides, and of a kind in which nothing adds up."""
    is_inert = all(leaf is None or isinstance(leaf, str | bool) for _, leaf in leaves(values))
    return is_inert and all(value == values[0] for value in values)


def _holds_other_data(own: Any, theirs: Any) -> bool:
    """For an attribute that nothing declares. Equal ones are settings, and objects cannot be compared."""
    with suppress(TypeError):
        is_data = isinstance(theirs, list | dict | deque | set | torch.Tensor)
        return is_data and digest(_unboxed(own)) != digest(_unboxed(theirs))
    return False


def _unboxed(value: Any) -> Any:
    return list(value) if isinstance(value, deque | set) else value


def _as_saved(leaf: Any) -> Any:
    return None if isinstance(leaf, IgniteMetric) else leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf


def _restored(current: Any, saved: Any, device: torch.device) -> Any:
    """A copy of the saved value, in the kind of container and on the device that the attribute has."""
    if metrics_in(current):
        return map_leaves(
            lambda own, kept: own if isinstance(own, IgniteMetric) else _restored(own, kept, device),
            current,
            saved,
        )
    place = current.device if isinstance(current, torch.Tensor) else device
    saved = map_tensors(lambda tensor: tensor.to(place), copy.deepcopy(saved))
    if saved is None or not isinstance(current, MutableMapping | deque | set):
        return saved
    container: Any = copy.copy(current)
    container.clear()
    (container.extend if isinstance(container, deque) else container.update)(saved)
    return container
