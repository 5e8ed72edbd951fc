"""Tries whether a batch adds the same to the states each time, whatever they held before.

The merge rests on that, and no declaration of torchmetrics promises it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...common.nested import map_tensors
from .call import Call
from .closeness import are_close, between_repeats, between_sums
from .errors import UnmergeableError, outside_add_state
from .reductions import own_copy
from .worker import Assigned, Worker

# A small past shows a slight dependence, and a large one a threshold. One is odd, for `Extreme`.
_EARLIER_BATCHES = (3, 1024)


def is_due(batch_number: int) -> bool:
    """At batches 1, 8, 64 and so on, since a trial costs three more updates."""
    return batch_number.bit_count() == 1 and batch_number.bit_length() % 3 == 1


def update_with_trial(worker: Worker, call: Call) -> tuple[list[Any], Assigned]:
    """As the worker's ``update`` from blank states."""

    def update(states: Sequence[Any], assigned: Assigned) -> tuple[list[Any], Assigned]:
        # An update may change its arguments.
        return worker.update(map_tensors(torch.clone, call), states, assigned)

    before = worker.contents(in_networks=True)
    shares, assigned = update(worker.blanks(), {})
    worker.check_unchanged()
    for name, contents in worker.contents(in_networks=True).items():
        if contents != before[name]:
            raise UnmergeableError(
                f"its update changes the buffers of the network {name!r}. Call eval() on that, or declare "
                "them with add_state"
            )

    again, _ = update(worker.blanks(), {})
    for reduction, share, other in zip(worker.reductions, shares, again, strict=True):
        if not are_close(share, other, between_repeats):
            raise UnmergeableError(
                f"one batch gives {reduction.name!r} another value each time, so its update is random, or "
                "remembers something. Draw the random numbers before the update, and call eval() on networks"
            )

    for batches in _EARLIER_BATCHES:
        pairs = [*zip(worker.reductions, shares, strict=True)]
        try:
            earlier = [reduction.as_if_after(share, batches) for reduction, share in pairs]
            expected = [own.combined(past, share) for (own, share), past in zip(pairs, earlier, strict=True)]
            found, assigned_later = update([*map(own_copy, earlier)], map_tensors(torch.clone, assigned))
        except Exception as error:
            raise UnmergeableError(
                f"its update fails on other states than its own, with {error!r}"
            ) from error
        for name in assigned_later:
            if name not in assigned or not are_close(assigned[name], assigned_later[name], between_repeats):
                raise outside_add_state(name)
        for reduction, own, theirs in zip(worker.reductions, expected, found, strict=True):
            if not are_close(own, theirs, between_sums):
                raise UnmergeableError(
                    f"what its update does to {reduction.name!r} depends on earlier batches, or is not what "
                    "its dist_reduce_fx says. Let update only add, append or take an extreme, and leave the "
                    "rest to compute"
                )
    return shares, assigned
