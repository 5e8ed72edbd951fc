"""Starts every rank's optimizer from rank 0's hyperparameters and state.

Entries are changed in place, and only those that differ, so schedulers and wrappers keep their hold.
"""

import warnings
from collections.abc import Mapping, MutableMapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...common.nested import leaves
from ..backends.torch.dtensors import is_distributed_tensor
from ..errors import name_ranks
from ..exchange.broadcast import broadcast
from ..exchange.wire import digest
from ..group import Group
from .agreement import check_alike, laid_out, layout_of

_Place = tuple[str, Any, Any]
"""Such as ("param_groups", 0, "lr"), or ("state", the parameter's place in `_parameters`, "exp_avg")."""

_Digests = Mapping[_Place, str | None]
"""None for a value that cannot be sent."""

_DOING = "parallelize"


def start_from_rank_zero(optimizer: Optimizer, names: Mapping[Tensor, str], group: Group) -> None:
    """``names`` has the parameters that ranks share. A sharded optimizer is left alone."""
    if group.size == 1 or hasattr(optimizer, "consolidate_state_dict"):
        return
    places = {parameter: place for place, parameter in enumerate(names)}
    members = [[places.get(each) for each in part["params"]] for part in optimizer.param_groups]
    if _are_shares(group._channel.gather(_DOING, members)):
        warnings.warn(
            "Each rank's optimizer has other parameters, so parallelize takes it to be sharded, and only "
            "your own code keeps the ranks' weights alike. If it is not sharded, give every rank's "
            "optimizer the same parameters.",
            stacklevel=3,
        )
        return
    cure = "Build the same optimizer, with the same groups, on every rank."
    check_alike(_facts(optimizer, names, places), group, _DOING, cure)
    parameters = _parameters(optimizer.param_groups, places)

    with group._channel.guard(_DOING):
        own = _entries(optimizer, parameters, names)
        digests = {place: _digest(value) for place, value in own.items()}
    by_rank: list[_Digests] = group._channel.gather(_DOING, digests)
    if not _has_layers_of_state(by_rank) and not _has_slices_of_state(parameters, own, group):
        _warn_of_what_stays(by_rank)
        _take_rank_zeros(optimizer, parameters, own, by_rank, group)


def _are_shares(members_by_rank: list[list[list[int | None]]]) -> bool:
    shares = {frozenset(place for part in members for place in part) for members in members_by_rank}
    return len(shares) > 1 and all(shares) and all(a.isdisjoint(b) for a, b in combinations(shares, 2))


def _has_layers_of_state(by_rank: list[_Digests]) -> bool:
    """Rank 0 has state for some parameters, and another rank has it for others."""
    first, *others = ({owner for part, owner, _ in each if part == "state"} for each in by_rank)
    return bool(first) and any(each and each.isdisjoint(first) for each in others)


def _has_slices_of_state(parameters: list[Tensor], own: Mapping[_Place, Any], group: Group) -> bool:
    """The ranks' tensors for some parameter are all smaller than it, and make it up, but for padding."""
    sizes = [parameter.numel() for parameter in parameters]
    tensors = {place: each for place, each in own.items() if place[0] == "state" and isinstance(each, Tensor)}
    small = {place: t.numel() for place, t in tensors.items() if t.ndim and t.numel() < sizes[place[1]]}
    by_rank = group._channel.gather(_DOING, small)
    totals = {place: sum(each.get(place, 0) for each in by_rank) for place in by_rank[0]}
    return any(0 <= total - sizes[place[1]] < group.size for place, total in totals.items())


def _facts(optimizer: Optimizer, names: Mapping[Tensor, str], places: Mapping[Tensor, int]) -> dict[str, str]:
    facts = {
        "the optimizer's class": type(optimizer).__name__,
        "the sizes of the optimizer's groups": str([len(part["params"]) for part in optimizer.param_groups]),
    }
    return facts | {
        f"member {place} of the optimizer's group {index}": names.get(each, "not shared")
        for index, part in enumerate(optimizer.param_groups)
        for place, each in enumerate(_parameters([part], places))
    }


def _parameters(groups: list[dict[str, Any]], places: Mapping[Tensor, int]) -> list[Tensor]:
    """In the model's order. A group that was made from a set has another on each rank."""
    members = (parameter for part in groups for parameter in part["params"])
    return sorted(members, key=lambda parameter: places.get(parameter, len(places)))


def _entries(
    optimizer: Optimizer, parameters: list[Tensor], shared: Mapping[Tensor, str]
) -> dict[_Place, Any]:
    tables: dict[tuple[str, Any], Any] = {("defaults", 0): getattr(optimizer, "defaults", {})}
    tables |= {("param_groups", index): part for index, part in enumerate(optimizer.param_groups)}
    for index, parameter in enumerate(parameters):
        if parameter in shared and parameter in optimizer.state:
            tables["state", index] = optimizer.state[parameter]
    # Some optimizers keep more in their state, under names.
    tables["named state", 0] = optimizer.state
    return {
        (*where, key): value
        for where, table in tables.items()
        if isinstance(table, Mapping)
        for key, value in table.items()
        if isinstance(key, str) and key not in ("params", "param_names")
    }


def _table(optimizer: Optimizer, parameters: list[Tensor], place: _Place) -> MutableMapping[Any, Any]:
    part, owner, _ = place
    if part == "state":
        return optimizer.state.setdefault(parameters[owner], {})
    if part == "param_groups":
        return optimizer.param_groups[owner]
    return optimizer.defaults if part == "defaults" else optimizer.state


def _digest(value: Any) -> str | None:
    if any(is_distributed_tensor(leaf) for _, leaf in leaves(value)):
        return None
    try:
        return digest(value)
    except TypeError:
        return None


def _take_rank_zeros(
    optimizer: Optimizer,
    parameters: list[Tensor],
    own: Mapping[_Place, Any],
    by_rank: list[_Digests],
    group: Group,
) -> None:
    first = by_rank[0]
    differing = [
        place for place, text in first.items() if text and any(each.get(place) != text for each in by_rank)
    ]
    if differing:
        sent = [(own[place], layout_of(own[place])) for place in differing] if group.rank == 0 else None
        for place, (value, layout) in zip(differing, broadcast(group._channel, _DOING, sent), strict=True):
            if by_rank[group.rank].get(place) != first[place]:
                _put(_table(optimizer, parameters, place), place[2], laid_out(value, layout))
    for place in own.keys() - first.keys():
        if place[0] == "state":
            del _table(optimizer, parameters, place)[place[2]]


def _put(table: MutableMapping[Any, Any], key: str, value: Any) -> None:
    old = table.get(key)
    if isinstance(old, Tensor) and isinstance(value, Tensor) and _form(old) == _form(value):
        with torch.no_grad():
            old.copy_(value)
    else:
        table[key] = value


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout


def _warn_of_what_stays(by_rank: list[_Digests]) -> None:
    for place, text in by_rank[0].items():
        lacking = [rank for rank, each in enumerate(by_rank) if place not in each or each[place]]
        if text is None and lacking:
            warnings.warn(
                f"The entry {place[2]!r} in the {place[0]} of rank 0's optimizer is not plain data, so it "
                f"cannot be copied to {name_ranks(lacking)}. Load the optimizer's state on every rank.",
                stacklevel=4,
            )
            return
    starts = [place for place in by_rank[0] if place[0] == "param_groups" and place[2] == "initial_lr"]
    if any(len({each[place] for each in by_rank if place in each}) > 1 for place in starts):
        warnings.warn(
            "The ranks' schedulers started from different learning rates. The optimizer now has rank 0's, "
            "but a scheduler may set its own again. Build the scheduler after parallelize.",
            stacklevel=4,
        )
