"""Gives the merged states to the metric's own ``compute``."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...distributed.exchange.wire import digest
from ..core.partial_results import warn_of_result
from .closeness import are_close, between_orders, between_repeats
from .errors import UnmergeableError, outside_add_state
from .kept import Items, in_order_of_data, in_order_of_values
from .reductions import Folded, Listed, Reduction
from .shares import ASSIGNED, KEPT, REFUSALS, from_plain
from .worker import Assigned, Worker


def result_from(merged: Mapping[str, Any], worker: Worker) -> Any:
    """``merged`` has the statistics of all ranks by name, so every rank comes to the same end.

    Kept batches have two orders (see kept.py). One gives the same bits whoever held them, and the other
    the plain metric's result. Mostly the two results differ only by rounding, and the first has both
    virtues. Where the order matters, as with tied scores, the plain metric's result wins.
    """
    for reason in merged.get(REFUSALS, ()):
        raise UnmergeableError(reason)
    assigned = _agreed(merged[ASSIGNED])
    by_state: dict[str, dict[str, Any]] = {}
    for key, value in merged.items():
        name, _, form = key.rpartition("|")
        by_state.setdefault(name, {})[form] = value
    totals = {each: each.total(by_state[each.name]) for each in worker.reductions if isinstance(each, Folded)}
    listed = [each for each in worker.reductions if isinstance(each, Listed)]

    def compute(batches: Sequence[Items]) -> Any:
        joined = {
            each: each.total([item for batch in batches for item in batch[index]])
            for index, each in enumerate(listed)
        }
        states: dict[Reduction, Any] = {**totals, **joined}
        return worker.compute([states[each] for each in worker.reductions], assigned)

    batches, is_order_known = in_order_of_data(merged.get(KEPT, []))
    if worker.is_orderless:
        batches = in_order_of_values(batches)
    result = compute(batches)
    if not (worker.has_computed and worker.is_all_torchmetrics):
        if not are_close(result, compute(batches), between_repeats):
            raise UnmergeableError(
                "its compute gives another result each time, so ranks would differ. Let it draw from a "
                "generator that it seeds itself"
            )
        worker.has_computed = True
    if len(batches) < 2 or worker.is_orderless:
        return result
    steady, needs_order = _steady_where_close(result, compute(in_order_of_values(batches)))
    # A few batches may be in both orders by chance.
    if not is_order_known and (needs_order or _steady_where_close(result, compute(batches[::-1]))[1]):
        warn_of_result(
            f"The result of {worker.name} depends on the order of its batches, as with tied scores or a "
            "value for each sample. It takes batch k to have gone to rank k mod size. To be sure of the "
            "order, update it from instep.distributed.eval_loader."
        )
    return steady


def _steady_where_close(plain: Any, steady: Any) -> tuple[Any, bool]:
    """And whether any part was not. The members of a collection are judged one by one."""
    if type(plain) is type(steady) is dict and plain.keys() == steady.keys():
        parts = {key: _steady_where_close(plain[key], steady[key]) for key in plain}
        return {key: part for key, (part, _) in parts.items()}, any(each for _, each in parts.values())
    return (steady, False) if are_close(plain, steady, between_orders) else (plain, True)


def _agreed(variants: Sequence[Assigned]) -> Assigned:
    first, last = variants[0], variants[-1]
    for name in sorted(first.keys() | last.keys()):
        if digest(first.get(name)) != digest(last.get(name)):
            raise outside_add_state(name)
    return from_plain(first)
