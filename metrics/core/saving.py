"""The format of a metric's ``state_dict``, and ignite's."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...common.nested import leaves
from .identity import Identity
from .state import Snapshot, State

_VERSION = 1
VERSION_KEY = "instep_metric_version"
IGNITE_KEY = "__metric_state_per_rank"
"""The one key of a state that ignite saved. It holds a dict of attributes for each rank."""


def pack(identity: Identity, content: Any) -> "OrderedDict[str, Any]":
    heading = {VERSION_KEY: _VERSION, "metric": identity.kind, "configuration": identity.configuration}
    return OrderedDict(heading, content=content)


def check(identity: Identity, state_dict: Any) -> None:
    """Raises unless a metric like this one saved it."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}")
    if VERSION_KEY not in state_dict:
        raise ValueError(
            f"{identity.kind} cannot load this state: no instep metric saved it. "
            f"Its keys are {list(state_dict)}."
        )
    if state_dict[VERSION_KEY] != _VERSION:
        raise ValueError(f"This state has version {state_dict[VERSION_KEY]}. Upgrade instep to load it.")
    identity.check_like(state_dict["metric"], state_dict["configuration"], "saved", "load")


def state_in(state_dict: Mapping[str, Any]) -> State:
    content = Snapshot.from_plain(state_dict["content"])
    if not is_one_ranks(state_dict):
        return State(restored=content)
    return State(state_dict["restored"] and Snapshot.from_plain(state_dict["restored"]), carried=content)


def is_one_ranks(state_dict: Mapping[str, Any]) -> bool:
    """Inside ignite's containers, release 0.1.0 saved each rank's own samples, and those it had loaded."""
    return "restored" in state_dict


def is_ignites(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and IGNITE_KEY in state_dict


def ranks_in_ignites(state_dict: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    by_rank = state_dict[IGNITE_KEY]
    if not (isinstance(by_rank, Sequence) and by_rank and all(isinstance(each, Mapping) for each in by_rank)):
        raise ValueError(f"A state that ignite saved has a dict for each rank, got {by_rank!r:.80}")
    return by_rank


def has_samples(ignites_state: Any) -> bool:
    """ignite resets to zeros, or to -1 for a maximum. The constants of its arithmetic are no samples."""
    totals = [leaf for keys, leaf in leaves(ignites_state) if keys[-2:-1] not in (("args",), ("kwargs",))]
    return any(each.any() if isinstance(each, torch.Tensor) else each not in (None, 0, -1) for each in totals)


def warn_of_ignites(identity: Identity) -> None:
    """It is no error, so that the rest of a checkpoint still loads."""
    warnings.warn(
        f"{identity.kind} does not load the state that ignite's saved, which lacks what an exact result "
        "needs. Until it is next reset, its result leaves out the samples in that state.",
        stacklevel=1,
    )
