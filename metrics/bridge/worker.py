"""Runs a private copy of the metric on one batch, or on the totals, and leaves it blank again."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch

from ...common.nested import map_tensors
from ..one_thread import one_thread
from . import special
from .attributes import (
    bookkeeping,
    contents_of,
    has_users_code,
    is_network,
    metrics_in,
    modules_in,
    settings_of,
    short_text,
)
from .call import Call, Signature
from .closeness import are_close, between_repeats, not_at_all
from .errors import UnmergeableError, outside_add_state
from .private_copy import REPLAYED_INPUTS, defaults_of, ignore, private_copy, take_over
from .reductions import Listed, Reduction, Summed, own_copy
from .sharing import leaders_in

Assigned = dict[str, Any]
"""The attributes, other than states, that a method has set. Their names have the way to their metric."""

_ABSENT: Any = object()


class Worker:
    """It keeps nothing of a batch, so the copies of a metric that `BySlice` makes share one.

    Attributes:
        name: That of the metric's class.
        device: Where its states are, and so where it works.
        reductions: One for each state of each metric in it. Lists of states and shares have their order.
        configuration: Its classes, settings and defaults, as text.
        is_all_torchmetrics: It has no class or function of the user's, and no network.
        has_users_class: A metric in it is of a class of the user's.
        is_orderless: The order of its batches is known to change no more than its rounding.
        only_counts: Its states are integer sums, and a bad batch raises before it has changed any.
        refusal: Why it cannot be merged, once a batch has shown that.
    """

    def __init__(self, metric: Any) -> None:
        self.name, self._root = type(metric).__name__, private_copy(metric)
        modules, self._metrics = modules_in(self._root), metrics_in(self._root)
        self._holders = {path: each for path, each in modules.items() if not is_network(each)}
        self.device: torch.device = next(iter(self._metrics.values())).device
        self.signature = Signature([(each, len(metrics_in(each)) > 1) for each in self._metrics.values()])
        self.configuration = self._configuration()
        self.is_all_torchmetrics = not any(map(has_users_code, modules.values()))
        self.has_users_class = not all(map(special.is_torchmetrics_own, self._metrics.values()))
        self.has_network = len(self._holders) < len(modules)
        self.batches_seen, self.has_computed = 0, False
        self.refusal: str | None = None

        self.reductions: list[Reduction] = []
        self._places: list[tuple[dict[str, Any], str]] = []
        self._leaders = leaders_in(self._root)
        for path, each in self._metrics.items():
            reductions = take_over(each, path, self.has_users_class)
            if path in self._leaders:
                vars(each)["update"] = ignore
            else:
                self.reductions += reductions.values()
                self._places += [(vars(each), name) for name in reductions]
        listed = (each.name for each in self.reductions if isinstance(each, Listed))
        with_lists = (self._metrics[_split(name)[0]] for name in listed)
        self.is_orderless = not self.has_users_class and all(map(special.is_orderless, with_lists))
        are_counts = (type(each) is Summed and each.default.dtype == torch.int64 for each in self.reductions)
        is_one = len({id(own) for own, _ in self._places}) == 1
        is_safe = self.is_all_torchmetrics and not any(map(special.may_fail_halfway, self._metrics.values()))
        self.only_counts = is_safe and is_one and all(are_counts)

        self._put([own_copy(reduction.default) for reduction in self.reductions])
        self._originals = [(path, vars(each), dict(vars(each))) for path, each in self._holders.items()]
        self._states = [(own, name, own[name]) for own, name in self._places]
        self._contents = self.contents(in_networks=False)

    def __reduce__(self) -> Any:
        return Worker, (self._root,)

    def __copy__(self) -> "Worker":
        return Worker(self._root)

    def update(
        self, call: Call, states: Sequence[Any] | None = None, assigned: Assigned | None = None
    ) -> tuple[list[Any], Assigned]:
        """What the batch makes of blank states, or of those, which it may change, and what else it sets."""
        if assigned:
            self._assign(assigned)
        try:
            # Inference mode is quicker, but a user's code may keep a tensor that it makes.
            mode = torch._C._InferenceMode(True) if self.is_all_torchmetrics else torch.no_grad()
            with mode, torch._C._DisableAutocast():
                self._put(states or [reduction.blank() for reduction in self.reductions])
                _on_one_thread(self._root.update, call.args, call.kwargs)
        finally:
            outcome = self._take()
        return outcome

    def compute(self, states: Sequence[Any], assigned: Assigned) -> Any:
        result, noted = self._compute(states, assigned)
        # What it notes is forgotten here. The plain metric would keep it, so it must not be read.
        for name in noted:
            try:
                again, _ = self._compute(states, assigned | {name: _ABSENT})
                is_read = not are_close(result, again, between_repeats)
            except Exception:
                is_read = True
            if is_read:
                raise UnmergeableError(
                    f"its compute changes {name!r}, so a result may depend on earlier ones. Keep that outside"
                )
        self.check_unchanged()
        return result

    def check_reset(self) -> None:
        """Raises if ``reset`` would leave samples in a state, since ours forgets them all."""
        self._put([_other_than(reduction.default) for reduction in self.reductions])
        try:
            for each in self._metrics.values():
                each.reset()
        finally:
            states, _ = self._take()
        for reduction, state in zip(self.reductions, states, strict=True):
            if not are_close(reduction.default, state, not_at_all):
                raise UnmergeableError(
                    f"its reset keeps the state {reduction.name!r}, as reset_real_features=False does. "
                    "Without that, save a state_dict with those samples, and load it after each reset"
                )

    def contents(self, in_networks: bool) -> dict[str, Any]:
        states = {reduction.name for reduction in self.reductions}
        by_path = {path: contents_of(each, in_networks) for path, each in self._holders.items()}
        named = ((path + name, each) for path, own in by_path.items() for name, each in own.items())
        return {name: each for name, each in named if name not in states}

    def check_unchanged(self) -> None:
        """Raises if an attribute, such as a list, was changed in place."""
        now = self.contents(in_networks=False)
        for name in sorted(now.keys() | self._contents.keys()):
            if now.get(name) != self._contents.get(name):
                raise outside_add_state(name)

    def _compute(self, states: Sequence[Any], assigned: Assigned) -> tuple[Any, list[str]]:
        """The result, and the attributes other than states to which it has given a new value."""
        self._put([self._copy_of(state) for state in states])
        borrowed = {
            path + reduction.name.removeprefix(leader): self._copy_of(state)
            for path, leader in self._leaders.items()
            for reduction, state in zip(self.reductions, states, strict=True)
            if reduction.name.startswith(leader)
        }
        self._assign(map_tensors(self._copy_of, assigned) | borrowed)
        for each in self._metrics.values():
            if name := special.unused_attribute(each):
                vars(each)[name] = torch.zeros((), device=self.device)
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                result = _on_one_thread(self._root.compute, (), {})
        finally:
            _, now = self._take()

        def is_new(full_name: str) -> bool:
            path, name = _split(full_name)
            before = assigned.get(full_name, vars(self._holders[path]).get(name, _ABSENT))
            # It may only have been moved to another device.
            return not are_close(self._copy_of(before), self._copy_of(now[full_name]), not_at_all)

        return result, [name for name in now if name not in borrowed and is_new(name)]

    def _configuration(self) -> dict[str, str]:
        classes = (f"{path[:-1]} {type(each).__name__}".strip() for path, each in self._holders.items())
        texts = {"metric": ", ".join(classes)}
        for path, each in self._holders.items():
            defaults = defaults_of(each)
            texts |= {
                path + name: text for name, text in settings_of(each, [*defaults, REPLAYED_INPUTS]).items()
            }
            texts[f"{path}states"] = short_text({name: _form(default) for name, default in defaults.items()})
        return texts | {"metric": short_text(texts["metric"]).strip("'")}

    def _copy_of(self, state: Any) -> Any:
        """A ``compute`` may change its states in place."""
        if isinstance(state, torch.Tensor):
            return state.to(self.device, copy=True)
        return [*map(self._copy_of, state)] if type(state) is list else map_tensors(self._copy_of, state)

    def _put(self, states: Sequence[Any]) -> None:
        # Not through setattr, which takes a Module longer than many a whole update.
        for (own, name), state in zip(self._places, states, strict=True):
            own[name] = state

    def _assign(self, assigned: Assigned) -> None:
        for full_name, value in assigned.items():
            path, name = _split(full_name)
            vars(self._holders[path])[name] = value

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


def _split(full_name: str) -> tuple[str, str]:
    """The way to a metric, as `modules_in` has it, and an attribute of that."""
    path, dot, name = full_name.rpartition(".")
    return path + dot, name


def _other_than(default: Any) -> Any:
    if isinstance(default, list):
        return [torch.ones(1)]
    # A count of calls is no sample.
    return (default == 0).to(default) if isinstance(default, torch.Tensor) else default


def _form(default: Any) -> Any:
    """A default can be a setting, such as a data range."""
    if isinstance(default, list):
        return default
    return (default.dtype, [*default.shape], *([default] if default.cpu().any() else []))


def _on_one_thread(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A lone process has more threads than a rank, and would round its sums in another way."""
    if torch.get_num_threads() == 1:
        return function(*args, **kwargs)
    with one_thread():
        return function(*args, **kwargs)
