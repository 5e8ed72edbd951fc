"""The states in ``to_save`` that differ by rank, such as a loader's. The payload has the writer's."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from ....common.nested import leaves, map_leaves, map_tensors, spell
from ....distributed.backends.torch.dtensors import is_dtensor
from ....distributed.exchange.channel import Channel
from ....distributed.models.drift import sample_among
from .. import payload
from .differences import digest, send_to_writer, unlike_the_writers, unpack
from .parameters import of_kind, optimized_by

# In a rank's own state, it stands for a DTensor. Those are in the payload, whole.
_IN_PAYLOAD = "instep: a DTensor"


def capture_own_states(
    objects: Mapping[str, Any], states: Mapping[str, Any], channel: Channel, writer: int, tag: str
) -> dict[str, Any]:
    """Every rank calls it. ``nan`` and ``unloadable`` say where some rank's own state has such a fault."""
    found = {spell(place): (place, each) for place, each in payload.objects_in(objects)}
    parts = {name: _own_part(each, payload.state_at(states, place)) for name, (place, each) in found.items()}
    own = unlike_the_writers(parts, channel, writer, tag)
    nans = (payload.find_nan_in(found[name][1], state, found[name][0]) for name, state in own.items())
    unloadable = (payload.find_unloadable(state, found[name][0]) for name, state in own.items())
    samples = _sample_trained(objects) if channel.size > 1 else {}
    by_rank = channel.gather(
        tag, (list(own), next(filter(None, nans), None), next(filter(None, unloadable), None), samples)
    )
    names, nans, unloadable, samples = zip(*by_rank, strict=True)
    return {
        "differing": sorted({name for each in names for name in each}),
        "own_weights": [
            name
            for name, text in samples[writer].items()
            if any(each.get(name, text) != text for each in samples)
        ],
        "by_rank": send_to_writer(own, channel, writer, tag),
        "nan": _on_first_rank(nans),
        "unloadable": _on_first_rank(unloadable),
    }


def with_own_states(
    pairs: Mapping[str, tuple[Any, Any]],
    saved: Mapping[str, Any],
    saved_size: int,
    channel: Channel,
    tag: str,
) -> dict[str, tuple[Any, Any]]:
    """Takes each object and the writer's state, by place, and gives it this rank's. Every rank calls it."""
    if lost := [f"to_save{name}" for name in saved.get("own_weights", ()) if name in pairs]:
        warnings.warn(
            f"The weights of {' and '.join(lost)} differed between the ranks of the saved run. The "
            "checkpoint has only the writer's, and every rank now gets those. If they are meant to differ, "
            "give Checkpoint group=local() and a folder for each rank. If not, train them with parallelize.",
            stacklevel=1,
        )
    if saved_size != channel.size:
        return _for_another_size(pairs, saved["differing"], saved_size, channel, tag)
    own = unpack(saved["by_rank"].get(channel.rank))
    return {
        name: (each, _joined(each, state, own[name]) if name in own else state)
        for name, (each, state) in pairs.items()
    }


def _for_another_size(
    pairs: Mapping[str, tuple[Any, Any]], differing: list[str], saved_size: int, channel: Channel, tag: str
) -> dict[str, tuple[Any, Any]]:
    """With the writer's state of a loader, all ranks would read the writer's data. So that is left out."""
    loaders = {name: each for name, (each, _) in pairs.items() if payload.is_loader(each)}
    lost = [name for name in loaders if name in differing]
    if saved_size == 1:
        # One rank had nobody to differ from.
        by_rank = channel.gather(tag, {name: digest(each.state_dict()) for name, each in loaders.items()})
        lost = [name for name in loaders if len({digests.get(name) for digests in by_rank}) > 1]
    outcomes = [f"to_save{name} is not restored, and may repeat or skip samples" for name in lost]
    outcomes += [
        f"every rank gets the writer's state of to_save{name}"
        for name in differing
        if name in pairs and name not in lost
    ]
    if outcomes:
        warnings.warn(
            f"The checkpoint is from a world size of {saved_size} and this job's is {channel.size}, so "
            f"states that differ by rank cannot be restored: {'; '.join(outcomes)}. To keep them, resume at "
            "the same world size.",
            stacklevel=1,
        )
    return {name: pair for name, pair in pairs.items() if name not in lost}


def _sample_trained(objects: Mapping[str, Any]) -> dict[str, str]:
    """Other weights may differ in a sound job, such as an average that only the writer keeps."""
    optimized = (
        each for optimizer in of_kind(objects, Optimizer).values() for each in optimized_by(optimizer)
    )
    return sample_among(of_kind(objects, Module), {each for each in optimized if each.requires_grad})


def _own_part(each: Any, state: Any) -> Any:
    """Parameters and optimizers are the writer's, and buffers are in `rank_state`."""
    if isinstance(each, Module):
        state = {key: value for key, value in state.items() if key.endswith("_extra_state")}
    elif isinstance(each, Optimizer) or payload.is_consolidated(each):
        return None
    return map_tensors(lambda tensor: _IN_PAYLOAD if is_dtensor(tensor) else tensor, state)


def _joined(each: Any, writers: Any, own: Any) -> Any:
    places = (keys for keys, _ in leaves(own))

    def filled(leaf: Any) -> Any:
        keys = next(places)
        return payload.state_at(writers, keys) if isinstance(leaf, str) and leaf == _IN_PAYLOAD else leaf

    own = map_leaves(filled, own)
    if not isinstance(each, Module):
        return own
    # A copy keeps the modules' versions.
    state = copy.copy(writers)
    state.update(own)
    return state


def _on_first_rank(places: Iterable[str | None]) -> str | None:
    return next((f"{place} on rank {rank}" for rank, place in enumerate(places) if place), None)
