"""A private copy of the user's metric, which works on one batch, or on the totals, and is then blank again.

This is the one file that touches the private names of torchmetrics.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from types import MethodType
from typing import Any

import torch

from ...common.nested import map_leaves, map_tensors
from ..one_thread import one_thread
from . import special
from .attributes import (
    attributes_of,
    bookkeeping,
    contents_of,
    has_users_code,
    is_network,
    modules_in,
    settings_of,
    short_text,
    torchmetrics,
)
from .call import Call, Signature
from .closeness import are_close
from .errors import UnmergeableError
from .reductions import Calls, Listed, Reduction, reduction_for

Assigned = dict[str, Any]
"""The attributes, other than states, that a method has set. Their names have the way to their metric."""

_INPUTS = "replayed_inputs"
_NO_SYNC = {"sync_on_compute": False, "dist_sync_on_step": False, "_to_sync": False, "_is_synced": False}
_NO_CACHE = {"compute_with_cache": False, "_computed": None, "_forward_cache": None, "_cache": None}
_ABSENT: Any = object()


class Worker:
    """Networks, such as a feature extractor, are shared with the original. All else is copied once.

    Attributes:
        name: That of the metric's class.
        device: Where its states are, and so where it works.
        reductions: One for each state of each metric in it. Lists of states and shares have their order.
        configuration: Its classes, settings and defaults, as text.
        is_all_torchmetrics: It has no class or function of the user's, and no network.
        refusal: Why it cannot be merged, once a batch has shown that.
    """

    def __init__(self, metric: Any) -> None:
        self.name, self._root = type(metric).__name__, _private_copy(metric)
        modules = modules_in(self._root)
        self._holders = {path: each for path, each in modules.items() if not is_network(each)}
        self._metrics = _metrics_among(modules)
        self.device: torch.device = next(iter(self._metrics.values())).device
        self.is_all_torchmetrics = not any(map(has_users_code, modules.values()))
        self.batches_seen, self.has_computed = 0, False
        self.refusal: str | None = None
        self.signature = Signature(
            [(each, len(_metrics_among(modules_in(each))) > 1) for each in self._metrics.values()]
        )
        self.configuration = self._configuration()

        self.reductions: list[Reduction] = []
        self._places: list[tuple[dict[str, Any], str]] = []
        for path, each in self._metrics.items():
            for name, reduction in _take_over(each, path).items():
                self.reductions.append(reduction)
                self._places.append((vars(each), name))
        for each in self._holders.values():
            if isinstance(each, torchmetrics().MetricCollection):
                _stop_guessing_groups(each)
        self._put(self.blanks())
        self._originals = [(path, vars(each), dict(vars(each))) for path, each in self._holders.items()]
        self._states = [(own, name, own[name]) for own, name in self._places]
        self._contents = self.contents(in_networks=False)

    def __reduce__(self) -> Any:
        return Worker, (self._root,)

    def __copy__(self) -> "Worker":
        return Worker(self._root)

    def blanks(self) -> list[Any]:
        return [reduction.blank() for reduction in self.reductions]

    def update(self, call: Call, states: Sequence[Any], assigned: Assigned) -> tuple[list[Any], Assigned]:
        """What the batch makes of those states, which it may change, and what else it sets."""
        self._put(states, assigned)
        try:
            # Inference mode is quicker, but a user's code may keep a tensor that it makes.
            mode = torch._C._InferenceMode(True) if self.is_all_torchmetrics else torch.no_grad()
            with mode, torch._C._DisableAutocast():
                _on_one_thread(self._root.update, *call.args, **call.kwargs)
        finally:
            outcome = self._take()
        return outcome

    def compute(self, states: Sequence[Any], assigned: Assigned) -> Any:
        self._put(map_tensors(lambda tensor: tensor.to(self.device, copy=True), states), assigned)
        for each in self._metrics.values():
            if name := special.unused_attribute(each):
                vars(each)[name] = torch.zeros((), device=self.device)
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                result = _on_one_thread(self._root.compute)
        finally:
            _, now = self._take()
        # A new attribute is at most a note of the result. One that was there may carry over to the next.
        for name in now.keys() & self._contents.keys():
            if now[name] is not assigned.get(name, _ABSENT):
                raise UnmergeableError(
                    f"its compute changes {name!r}, so a result may depend on earlier ones. Keep that outside it"
                )
        self.check_unchanged()
        return result

    def check_reset(self) -> None:
        """Raises if ``reset`` would leave samples in a state, since ours forgets them all."""
        filled = [
            [torch.ones(1)] if isinstance(each, list) else each == 0 if torch.is_tensor(each) else 0
            for each in (reduction.default for reduction in self.reductions)
        ]
        self._put(filled)
        try:
            for each in self._metrics.values():
                each.reset()
        finally:
            states, _ = self._take()
        for reduction, state in zip(self.reductions, states, strict=True):
            if not reduction.name.endswith(_INPUTS) and not are_close(reduction.default, state, lambda _: 0):
                raise UnmergeableError(
                    f"its reset keeps the state {reduction.name!r}, as reset_real_features=False does. Without "
                    "that, save a state_dict with those samples, and load it after each reset"
                )

    def contents(self, in_networks: bool) -> dict[str, Any]:
        states = {reduction.name for reduction in self.reductions}
        return {
            path + name: contents_of(value, in_networks, in_objects=not special.is_torchmetrics_own(each))
            for path, each in self._holders.items()
            for name, value in attributes_of(each).items()
            if path + name not in states
        }

    def check_unchanged(self) -> None:
        """Raises if an attribute, such as a list, was changed in place."""
        now = self.contents(in_networks=False)
        for name in sorted(now.keys() | self._contents.keys()):
            if now.get(name) != self._contents.get(name):
                raise outside_add_state(name)

    def _configuration(self) -> dict[str, str]:
        classes = (f"{path[:-1]} {type(each).__name__}".strip() for path, each in self._holders.items())
        texts = {"metric": ", ".join(classes)}
        for path, each in self._holders.items():
            defaults = _defaults_of(each)
            texts |= {path + name: text for name, text in settings_of(each, [*defaults, _INPUTS]).items()}
            texts[f"{path}states"] = short_text({name: _form(default) for name, default in defaults.items()})
        return texts | {"metric": short_text(texts["metric"]).strip("'")}

    def _put(self, states: Sequence[Any], assigned: Assigned | None = None) -> None:
        # Not through setattr, which takes a Module longer than many a whole update.
        for (own, name), state in zip(self._places, states, strict=True):
            own[name] = state
        for full_name, value in assigned.items() if assigned else ():
            path, dot, name = full_name.rpartition(".")
            vars(self._holders[path + dot])[name] = value

    def _take(self) -> tuple[list[Any], Assigned]:
        """Takes the states out, and puts all attributes back as they were."""
        states, assigned = [], {}
        for own, name, blank in self._states:
            states.append(own[name])
            own[name] = blank
        for path, own, original in self._originals:
            if len(own) != len(original) or not all(map(is_, own.values(), original.values())):
                ignored = bookkeeping() | {special.unused_attribute(self._holders[path])}
                changed = (name for name, value in own.items() if value is not original.get(name, _ABSENT))
                assigned |= {path + name: own[name] for name in changed if name not in ignored}
                own.clear()
                own.update(original)
        return states, assigned


def outside_add_state(name: str) -> UnmergeableError:
    return UnmergeableError(
        f"it keeps something of its batches in {name!r}, which is no state. Declare that with add_state"
    )


def check_usable(metric: Any, has_group: bool) -> None:
    """For the user's own object, before it is copied."""
    modules = modules_in(metric) if isinstance(metric, torch.nn.Module) else {}
    for each in modules.values():
        special.refuse_if_known(each)
    library, metrics = torchmetrics(), _metrics_among(modules).values()
    if not (isinstance(metric, library.Metric | library.MetricCollection) and metrics):
        got = f"the class {metric.__name__}" if isinstance(metric, type) else f"{metric!r:.80}"
        raise TypeError(f"from_torchmetrics takes a Metric or a MetricCollection of torchmetrics, got {got}")
    if not has_group and any(vars(each)["process_group"] is not None for each in metrics):
        raise ValueError("from_torchmetrics does not use the metric's process_group. Pass it as group=.")
    if any(vars(each)["_update_count"] and _defaults_of(each) for each in metrics):
        warnings.warn(
            f"This {type(metric).__name__} has been updated already, and from_torchmetrics starts without "
            "those samples. Reset it first, and give them to the metric that from_torchmetrics returns.",
            stacklevel=4,
        )


def _metrics_among(modules: dict[str, Any]) -> dict[str, Any]:
    return {path: each for path, each in modules.items() if isinstance(each, torchmetrics().Metric)}


def _defaults_of(module: Any) -> dict[str, Any]:
    """ClasswiseWrapper also lists the states of the metric inside it."""
    own = vars(module)
    return {name: default for name, default in own.get("_defaults", {}).items() if name in own}


def _form(default: Any) -> Any:
    """A default can be a setting, such as a data range."""
    if isinstance(default, list):
        return default
    return (default.dtype, [*default.shape], *([default] if default.cpu().any() else []))


def _private_copy(metric: Any) -> Any:
    replacements: dict[int, Any] = {}
    for each in modules_in(metric).values():
        if is_network(each):
            replacements[id(each)] = each
        elif isinstance(each, torchmetrics().Metric):
            own = vars(each)
            replacements |= {id(own[name]): [] for name in _defaults_of(each) if isinstance(own[name], list)}
            # These may have a graph, or be impossible to copy.
            unused = (own[name] for name in ("process_group", "dist_sync_fn", "_computed", "_forward_cache"))
            replacements |= {id(value): None for value in unused if value is not None}
    with torch.inference_mode(False):
        return copy.deepcopy(metric, replacements)


def _take_over(metric: Any, path: str) -> dict[str, Reduction]:
    """Turns its sync and its cache off, and returns the reductions of its states."""
    own, library = vars(metric), torchmetrics().utilities.data
    own.update(_NO_SYNC | _NO_CACHE, distributed_available_fn=_never, compute_on_cpu=False, _update_count=1)
    own["compute"] = special.guarded(metric, own["compute"])
    if special.is_replayed(metric):
        own.update(update=partial(_keep_inputs, metric), compute=partial(_replay, metric, own["compute"]))
        return {_INPUTS: Listed(path + _INPUTS, [])}

    known = {getattr(library, f"dim_zero_{word}"): word for word in ("sum", "mean", "max", "min", "cat")}
    reductions: dict[str, Reduction] = {}
    for name, default in _defaults_of(metric).items():
        function = own["_reductions"][name]
        declared = function and known.get(function, f"the function {short_text(function)}")
        reductions[name] = reduction_for(path + name, copy.deepcopy(default), declared)
    if special.is_torchmetrics_own(metric):
        # Its wrapper only counts the calls and turns autograd off, and takes long for that.
        own["update"] = MethodType(type(metric).update, metric)
    else:
        reductions["_update_count"] = Calls(f"{path}update_count", 0)
    return reductions


def _stop_guessing_groups(collection: Any) -> None:
    """It joins members whose states are close after its first batch, which ranks would see differently."""
    if not isinstance(collection._enable_compute_groups, list):
        vars(collection).update(_enable_compute_groups=False, _groups_checked=False, _groups={})


def _on_one_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A lone process has more threads than a rank, and would round its sums in another way."""
    if torch.get_num_threads() == 1:
        return function(*args, **kwargs)
    with one_thread():
        return function(*args, **kwargs)


def _never() -> bool:
    return False


def _keep_inputs(metric: Any, *args: Any, **kwargs: Any) -> None:
    # So that bad input raises now.
    _after_updates(metric, [(args, kwargs)], lambda: None)
    vars(metric)[_INPUTS].append((args, kwargs))


def _replay(metric: Any, compute: Callable[[], Any]) -> Any:
    return _after_updates(metric, vars(metric)[_INPUTS], compute)


def _after_updates(metric: Any, calls: Sequence[Any], then: Callable[[], Any]) -> Any:
    own, defaults = vars(metric), _defaults_of(metric)
    before = {name: own[name] for name in defaults}
    own.update(map_leaves(torch.clone, defaults))
    try:
        for args, kwargs in calls:
            type(metric).update(metric, *args, **kwargs)
        return then()
    finally:
        own.update(before)
