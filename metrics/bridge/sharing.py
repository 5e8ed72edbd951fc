"""Which members of a collection have the same states, so that only one of them needs the batches.

torchmetrics groups those whose states are close after its first batch. That differs between ranks, and may
be chance. Here their code and their settings decide.
"""

from typing import Any

from .attributes import modules_in, settings_of, torchmetrics

# Their update reads only its arguments and settings, and subclasses differ only in their compute.
_PACKAGE = "torchmetrics.classification."


def leaders_in(metric: Any) -> dict[str, str]:
    """For each member that can borrow its states, the one that lends them. Both as `modules_in` has them."""
    if type(metric) is not torchmetrics().MetricCollection:
        return {}
    members = dict(metric.items(keep_base=True, copy_state=False))
    inside = [id(each) for member in members.values() for each in modules_in(member).values()]
    # A metric that is there twice gets each batch twice.
    if len(set(inside)) < len(inside):
        return {}
    leaders: dict[str, str] = {}
    for name, member in members.items():
        leaders[name] = next((each for each in leaders.values() if _are_alike(members[each], member)), name)
    return {f"{name}.": f"{leader}." for name, leader in leaders.items() if name != leader}


def _are_alike(first: Any, second: Any) -> bool:
    if not all(type(each).__module__.startswith(_PACKAGE) for each in (first, second)):
        return False
    if (
        type(first).update is not type(second).update
        or first.metric_state.keys() != second.metric_state.keys()
    ):
        return False
    own, theirs = (settings_of(each, each.metric_state) for each in (first, second))
    return all(own[name] == theirs[name] for name in own.keys() & theirs.keys())
