"""Tries whether a batch adds the same to the states each time, whatever they held before.

The merge rests on that, and no declaration of torchmetrics promises it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...common.nested import map_tensors
from .call import Call
from .closeness import are_close, between_repeats, between_sums, between_vast_sums, not_at_all
from .errors import UnmergeableError, outside_add_state
from .reductions import Reduction, Summed, own_copy
from .worker import Assigned, Worker


def is_due(batch_number: int) -> bool:
    """At batches 1, 8, 64 and so on, since a trial costs up to four more updates."""
    return batch_number.bit_count() == 1 and batch_number.bit_length() % 3 == 1


def update_with_trial(worker: Worker, call: Call) -> tuple[list[Any], Assigned]:
    """As the worker's ``update`` from blank states."""
    before = worker.contents(in_networks=True)
    shares, assigned = _update(worker, call)
    worker.check_unchanged()
    for name, contents in worker.contents(in_networks=True).items():
        if contents != before[name]:
            raise UnmergeableError(
                f"its update changes the buffers of the network {name!r}. Call eval() on that, or declare "
                "them with add_state"
            )

    again, _ = _update(worker, call)
    for reduction, share, other in zip(worker.reductions, shares, again, strict=True):
        if not are_close(share, other, between_repeats):
            raise UnmergeableError(
                f"one batch gives {reduction.name!r} another value each time, so its update is random, or "
                "remembers something. Draw the random numbers before the update, and call eval() on networks"
            )

    for are_long in _lengths_of_pasts(worker.reductions, shares):
        _check_after_past(worker, call, shares, are_long, assigned)
    return shares, assigned


def update_with_quick_trial(worker: Worker, call: Call) -> tuple[list[Any], Assigned]:
    """For every other batch of a user's class, which may have a branch that few batches reach.

    It tries only a long past. With a short one, a sum that happens to cancel would now and then be refused.
    """
    shares, assigned = _update(worker, call)
    _check_after_past(worker, call, shares, [True] * len(shares), assigned)
    return shares, assigned


def _update(
    worker: Worker, call: Call, states: Sequence[Any] | None = None, assigned: Assigned | None = None
) -> tuple[list[Any], Assigned]:
    # An update may change its arguments and attributes.
    return worker.update(map_tensors(torch.clone, call), states, map_tensors(torch.clone, assigned))


def _lengths_of_pasts(reductions: Sequence[Reduction], shares: Sequence[Any]) -> list[list[bool]]:
    """For each try, which states have a long past. A short one shows a slight dependence, a long one a limit.

    A long past hides what a batch adds to a float sum, so those take turns.
    """
    sums = [
        index
        for index, (reduction, share) in enumerate(zip(reductions, shares, strict=True))
        if isinstance(reduction, Summed) and torch.as_tensor(share).is_floating_point()
    ]
    short = [range(len(shares)), *((sums[::2], sums[1::2]) if sums else [()])]
    return [[index not in each for index in range(len(shares))] for each in short]


def _check_after_past(
    worker: Worker, call: Call, shares: Sequence[Any], are_long: Sequence[bool], assigned: Assigned
) -> None:
    states = [*zip(worker.reductions, shares, are_long, strict=True)]
    # An inner metric may be reset after each use, and then has no past.
    in_use = {_owner(each) for each, share, _ in states if not are_close(each.blank(), share, not_at_all)}
    try:
        earlier = [
            each.past(share, is_long) if _owner(each) in in_use else each.blank()
            for each, share, is_long in states
        ]
        expected = [
            each.combined(past, share) if _owner(each) in in_use else share
            for (each, share, _), past in zip(states, earlier, strict=True)
        ]
        found, assigned_later = _update(worker, call, [*map(own_copy, earlier)], assigned)
    except Exception as error:
        raise UnmergeableError(f"its update fails on other states than its own, with {error!r}") from error
    for name in assigned_later:
        if name not in assigned or not are_close(assigned[name], assigned_later[name], between_repeats):
            raise outside_add_state(name)
    for (reduction, _, is_long), own, theirs in zip(states, expected, found, strict=True):
        if not are_close(own, theirs, between_vast_sums if is_long else between_sums):
            raise UnmergeableError(
                f"what its update does to {reduction.name!r} depends on earlier batches, or is not what its "
                "dist_reduce_fx says. Let update only add, append or take an extreme, and leave the rest to "
                "compute"
            )


def _owner(reduction: Reduction) -> str:
    return reduction.name.rpartition(".")[0]
