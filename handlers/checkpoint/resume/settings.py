"""What a script sets up and a run may change: frozen parameters, parameter groups and hyperparameters."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ....common.nested import leaves, spell
from ..payload import objects_in
from .parameters import modes_of, parameters_of

Settings = dict[str, Any]

GROUPS = "groups"
"""In an optimizer's settings, the ids of each group's parameters. All else there is a hyperparameter."""

HAS_HYPERPARAMETERS = Optimizer | LRScheduler | BaseParamScheduler
# These are no hyperparameters, or repeat the optimizer's.
_LEFT_OUT = {"params", "param_names", "base_lrs", "_last_lr"}


class Script:
    """Knows each object's settings as the script made them, apart from what runs have changed since."""

    def __init__(self) -> None:
        self._settings: WeakKeyDictionary[Any, Settings] = WeakKeyDictionary()
        self._after_last_run: WeakKeyDictionary[Any, Settings] = WeakKeyDictionary()
        self._places: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()
        self._groups_at: dict[str, list[list[int]]] = {}

    def watch(self, objects: Mapping[str, Any]) -> None:
        for place, each in objects_in(objects):
            if isinstance(each, Module | HAS_HYPERPARAMETERS):
                self._settings.setdefault(each, {})
            if isinstance(each, Optimizer):
                self._places[each] = spell(place)

    def knows(self, each: Any) -> bool:
        return bool(self._settings.get(each))

    def settings_of(self, each: Any) -> Settings:
        """Of an object that was first met during the run, all that is known is how it is now."""
        return self._settings.get(each) or settings_now(each)

    def groups_of(self, optimizer: Optimizer, place: str) -> list[list[int]]:
        """If the run has put a new optimizer in that place, they are those of the one that it replaced."""
        is_replacement = not self.knows(optimizer) and place in self._groups_at
        return self._groups_at[place] if is_replacement else self.settings_of(optimizer)[GROUPS]

    def run_started(self) -> None:
        for each, earlier in list(self._settings.items()):
            now, left = settings_now(each), self._after_last_run.pop(each, {})
            by_script = {key: value for key, value in now.items() if key not in left or left[key] != value}
            self._settings[each] = earlier | by_script if earlier and left else now
        self._groups_at = {place: self._settings[each][GROUPS] for each, place in self._places.items()}

    def run_ended(self) -> None:
        self._after_last_run.update({each: settings_now(each) for each in self._settings})


def settings_now(each: Any) -> Settings:
    """A model's are ``requires_grad`` and ``training`` by name. Hyperparameters are texts, by place."""
    if isinstance(each, Module):
        modes = {name: part.training for name, part in modes_of(each).items()}
        return {name: parameter.requires_grad for name, parameter in parameters_of(each).items()} | modes
    if not isinstance(each, Optimizer):
        return _plain_values(".state_dict()", each.state_dict())
    groups = [[id(parameter) for parameter in group["params"]] for group in each.param_groups]
    return {GROUPS: groups} | _plain_values(".param_groups", each.param_groups)


def _plain_values(prefix: str, tree: Any) -> Settings:
    values = {}
    for keys, value in leaves(tree):
        if not _LEFT_OUT.isdisjoint(keys):
            continue
        if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            # 1 and 1.0 are the same rate.
            values[prefix + spell(keys)] = repr(value).removesuffix(".0")
    return values
