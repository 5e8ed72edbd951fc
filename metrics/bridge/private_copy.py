"""Copies the user's metric, and turns off all that torchmetrics does around its ``update`` and ``compute``.

This is the one file that touches the private names of torchmetrics.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import MethodType
from typing import Any

import torch

from ...common.nested import leaves, map_leaves
from ..core.holding import WITHOUT_FLOAT64
from . import special
from .attributes import attributes_of, is_network, metrics_in, modules_in, short_text, torchmetrics
from .errors import UnmergeableError
from .reductions import Calls, Listed, Reduction, reduction_for

REPLAYED_INPUTS = "replayed_inputs"

_NO_CACHE = {"compute_with_cache": False, "_computed": None, "_forward_cache": None, "_cache": None}
_NO_GROUPS = {"_enable_compute_groups": False, "_groups_checked": False, "_groups": {}}
# These may hold a graph, or be impossible to copy.
_NOT_COPIED = ("process_group", "dist_sync_fn", "_computed", "_forward_cache")


def check_usable(metric: Any, has_group: bool) -> None:
    """For the user's own object, before it is copied."""
    library, is_module = torchmetrics(), isinstance(metric, torch.nn.Module)
    for each in modules_in(metric).values() if is_module else ():
        special.refuse_if_known(each)
    is_metric = isinstance(metric, library.Metric | library.MetricCollection)
    if not (is_metric and (metrics := metrics_in(metric).values())):
        got = f"the class {metric.__name__}" if isinstance(metric, type) else f"{metric!r:.80}"
        raise TypeError(f"from_torchmetrics takes a Metric or a MetricCollection of torchmetrics, got {got}")
    if not has_group and any(each.process_group is not None for each in metrics):
        raise ValueError("from_torchmetrics does not use the metric's process_group. Pass it as group=.")
    if any(each.update_called and defaults_of(each) for each in metrics):
        warnings.warn(
            f"This {type(metric).__name__} has been updated already, and from_torchmetrics starts without "
            "those samples. Reset it first, and give them to the metric that from_torchmetrics returns.",
            stacklevel=4,
        )


def private_copy(metric: Any) -> Any:
    """It shares networks and parameters, which may be large, and may go on training."""
    replacements: dict[int, Any] = {}
    for each in modules_in(metric).values():
        values = (value for _, value in leaves(attributes_of(each)))
        for value in (value.__self__ if isinstance(value, MethodType) else value for value in values):
            if isinstance(value, torch.nn.Parameter) or is_network(value):
                replacements[id(value)] = value
    is_all_own = not replacements
    for own, defaults in ((vars(each), defaults_of(each)) for each in metrics_in(metric).values()):
        replacements |= {id(own[name]): [] for name in defaults if isinstance(own[name], list)}
        replacements |= {id(own[name]): None for name in _NOT_COPIED if own[name] is not None}
    with torch.inference_mode(False):
        twin = copy.deepcopy(metric, replacements)
        # As for instep's own metrics, the work of XLA and MPS is done on the host.
        if is_all_own and any(each.device.type in WITHOUT_FLOAT64 for each in metrics_in(twin).values()):
            twin.cpu()
    for each in modules_in(twin).values():
        if isinstance(each, torchmetrics().MetricCollection):
            vars(each).update(_NO_GROUPS)
    return twin


def defaults_of(module: Any) -> dict[str, Any]:
    """Of its own states. ClasswiseWrapper also lists those of the metric inside it."""
    own = vars(module)
    declared = own.get("_defaults", {}).items()
    return {name: default for name, default in declared if name in own and name != REPLAYED_INPUTS}


def take_over(metric: Any, path: str, has_users_class: bool) -> dict[str, Reduction]:
    """For each metric in a private copy. Returns the reductions of its states, by their attributes.

    A user's class, be it this one or one around it, may call ``forward`` and read ``update_count``.
    """
    own, library = vars(metric), torchmetrics().utilities.data
    own.update(_NO_CACHE, sync=ignore, unsync=ignore, compute_on_cpu=False, _update_count=1, _is_synced=False)
    own["compute"] = special.guarded(metric, own["compute"])
    calls: dict[str, Reduction] = (
        {"_update_count": Calls(f"{path}update_count", 0)} if has_users_class else {}
    )
    if special.is_replayed(metric):
        if len(modules_in(metric)) > 1:
            raise UnmergeableError(
                "its update runs again at compute, as its base class needs, and the modules inside it would "
                "see each batch twice. Keep those outside, or beside it in a MetricCollection"
            )
        metric.add_state(REPLAYED_INPUTS, [])
        own.update(update=partial(_keep_inputs, metric), compute=partial(_replay, metric, own["compute"]))
        return {REPLAYED_INPUTS: Listed(path + REPLAYED_INPUTS, [])} | calls

    known = {getattr(library, f"dim_zero_{word}"): word for word in ("sum", "mean", "max", "min", "cat")}
    reductions: dict[str, Reduction] = {}
    for name, default in defaults_of(metric).items():
        function = own["_reductions"][name]
        declared = function and known.get(function, f"the function {short_text(function)}")
        reductions[name] = reduction_for(path + name, default, declared)
    if has_users_class:
        return reductions | calls
    # Its wrapper only counts the calls and turns autograd off, and takes long for that.
    own["update"] = MethodType(type(metric).update, metric)
    if type(metric).__setattr__ is torchmetrics().Metric.__setattr__:
        metric.__class__ = _with_plain_setattr(type(metric))
    return reductions


@cache
def _with_plain_setattr(cls: Any) -> type:
    """A Module looks at each value that it is given, which is a good part of the time of a small update."""

    def as_the_original(metric: Any, protocol: int) -> Any:
        return object.__new__, (cls,), metric.__getstate__()

    own = {"__module__": cls.__module__, "__setattr__": object.__setattr__, "__reduce_ex__": as_the_original}
    return type(cls.__name__, (cls,), own)


def ignore(*args: Any, **kwargs: Any) -> None:
    """Takes the place of a method."""


def _keep_inputs(metric: Any, *args: Any, **kwargs: Any) -> None:
    # So that bad input raises now.
    _after_updates(metric, [(args, kwargs)], lambda: None)
    vars(metric)[REPLAYED_INPUTS].append((args, kwargs))
    vars(metric)["_update_count"] += 1


def _replay(metric: Any, compute: Callable[[], Any]) -> Any:
    return _after_updates(metric, vars(metric)[REPLAYED_INPUTS], compute)


def _after_updates(metric: Any, calls: Sequence[Any], then: Callable[[], Any]) -> Any:
    own, defaults = vars(metric), defaults_of(metric)
    before = {name: own[name] for name in defaults}
    own.update(map_leaves(torch.clone, defaults))
    try:
        for args, kwargs in calls:
            type(metric).update(metric, *args, **kwargs)
        return then()
    finally:
        own.update(before)
