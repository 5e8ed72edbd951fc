"""An optimizer's parameter groups. The run's changes are replayed, and the script's win.

torch loads a state by position, and only into groups of the same sizes. Here it is matched by name.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from torch.optim import Optimizer

from ....common.nested import leaves
from .parameters import first_names, model_parameters, of_kind, optimized_by
from .settings import GROUPS, Script, settings_now

_Groups = list[list[torch.Tensor]]


def capture_groups(objects: Mapping[str, Any], script: Script) -> dict[str, Any]:
    """By the parameters' names. One that is in no model has None."""
    names = first_names(model_parameters(objects))
    return {
        place: {
            "start": _named(script.groups_of(optimizer, place), names),
            "now": _named(settings_now(optimizer)[GROUPS], names),
        }
        for place, optimizer in of_kind(objects, Optimizer).items()
    }


def saved_order(objects: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, list[torch.Tensor | None]]:
    """Each optimizer's parameters as they were saved: by name, or else by position."""
    by_name, orders = model_parameters(objects), {}
    for place, optimizer in of_kind(objects, Optimizer).items():
        if place in saved:
            names = list(chain(*saved[place]["now"]))
            present = chain(optimized_by(optimizer), repeat(None))
            orders[place] = [by_name.get(name, each) for name, each in zip(names, present, strict=False)]
    return orders


class Regrouping:
    """The groups that one optimizer is to have after a resume.

    Attributes:
        sources: For each, the saved group whose hyperparameters it gets, if any. None if the groups are
            just those that were saved.
    """

    def __init__(
        self,
        place: str,
        optimizer: Optimizer,
        saved: Mapping[str, Any],
        objects: Mapping[str, Any],
        script: Script,
    ) -> None:
        self._place, self.optimizer = place, optimizer
        by_name, ids = model_parameters(objects), script.groups_of(optimizer, place)
        by_id = {id(each): each for each in chain(by_name.values(), optimized_by(optimizer))}
        scripted = [[by_id[key] for key in group if key in by_id] for group in ids]
        self._saved = [
            self._find(number, names, by_name, scripted) for number, names in enumerate(saved["now"])
        ]
        self._groups, self._names = self._saved, first_names(by_name)
        if _named(ids, self._names) != saved["start"]:
            taken = set(chain(*ids))
            added = ([p for p in group if id(p) not in taken] for group in self._saved[len(saved["start"]) :])
            self._groups = [*scripted, *filter(None, added)]
        self.sources = None if _ids(self._groups) == _ids(self._saved) else self._match()
        if replayed := set(chain(*_ids(self._groups))) - set(chain(*ids)):
            _pass_over_again(optimizer, replayed)

    def regroup(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Gives the optimizer its groups, and returns the saved ``state`` as it fits them."""
        optimizer, sources = self.optimizer, self.sources or range(len(self._groups))
        del optimizer.param_groups[len(self._groups) :]
        for group, parameters in zip(optimizer.param_groups, self._groups, strict=False):
            if _ids([group["params"]]) != _ids([parameters]):
                group["params"] = list(parameters)
        for parameters, source in [*zip(self._groups, sources, strict=True)][len(optimizer.param_groups) :]:
            options = {} if source is None else state["param_groups"][source]
            optimizer.add_param_group({**options, "params": parameters})
        return state if self.sources is None else self._fitted(state, self.sources)

    def renumbered(self, hyperparameters: Mapping[str, str]) -> Mapping[str, str]:
        if self.sources is None:
            return hyperparameters
        prefix = f"{self._place}.param_groups"
        return {name: value for name, value in hyperparameters.items() if not name.startswith(prefix)} | {
            f"{prefix}[{number}]{name.removeprefix(old)}": value
            for number, source in enumerate(self.sources)
            for name, value in hyperparameters.items()
            if name.startswith(old := f"{prefix}[{source}]")
        }

    def _find(
        self, number: int, names: Sequence[Any], by_name: Mapping[str, torch.Tensor], scripted: _Groups
    ) -> list[torch.Tensor]:
        if all(name in by_name for name in names):
            return [by_name[name] for name in names]
        if number < len(scripted) and len(scripted[number]) == len(names):
            return [by_name.get(name, each) for name, each in zip(names, scripted[number], strict=True)]
        raise ValueError(
            f"The saved to_save{self._place} had a parameter group {number} of {len(names)} tensors, and "
            "this one has no such group. They cannot be found by name, since not all belong to a model in "
            "to_save. Add that group before trainer.run."
        )

    def _match(self) -> list[int | None]:
        """Of groups that the script has split, the first goes on as the saved one."""
        numbers = {key: number for number, group in enumerate(_ids(self._saved)) for key in group}
        sources: list[int | None] = []
        for group in _ids(self._groups):
            found = (numbers[key] for key in group if key in numbers)
            sources.append(next((number for number in found if number not in sources), None))
        return sources

    def _fitted(self, state: Mapping[str, Any], sources: Sequence[int | None]) -> dict[str, Any]:
        saved_keys = chain(*(group["params"] for group in state["param_groups"]))
        old_keys = dict(zip(chain(*_ids(self._saved)), saved_keys, strict=True))
        new_keys = {key: index for index, key in enumerate(chain(*_ids(self._groups)))}
        groups = []
        for own, source in zip(self.optimizer.param_groups, sources, strict=True):
            group = {**(own if source is None else state["param_groups"][source])}
            # Without them, torch keeps the optimizer's own.
            group.pop("param_names", None)
            groups.append(group | {"params": [new_keys[id(each)] for each in own["params"]]})
        kept = (key for key in new_keys if old_keys.get(key) in state["state"])
        return {
            **state,
            "state": {new_keys[key]: state["state"][old_keys[key]] for key in kept},
            "param_groups": groups,
        }

    def warn_of_dropped(self) -> None:
        """Call it once the layers that the saved run had unfrozen train again."""
        kept, names = set(chain(*_ids(self._groups))), self._names
        if dropped := [p for p in chain(*self._saved) if id(p) not in kept and p.requires_grad]:
            warnings.warn(
                f"The saved to_save{self._place} trained {len(dropped)} tensors that this one lacks, such as "
                f"to_save{names.get(id(dropped[0]), self._place)}. They no longer train, and their state is "
                "dropped. Add them to the optimizer before trainer.run, or freeze them.",
                stacklevel=1,
            )


def _pass_over_again(optimizer: Optimizer, replayed: set[int]) -> None:
    """The handler that added a group runs again if its epoch was unfinished, and torch would refuse that."""
    add = optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        if isinstance(param_group["params"], Iterator):
            param_group["params"] = list(param_group["params"])
        ids = {id(each) for _, each in leaves(param_group["params"]) if not isinstance(each, str)}
        if not (ids and ids <= replayed & set(map(id, optimized_by(optimizer)))):
            add(param_group)

    vars(optimizer)["add_param_group"] = add_param_group


def _named(groups: Sequence[Sequence[int]], names: Mapping[int, str]) -> list[list[str | None]]:
    return [[names.get(key) for key in group] for group in groups]


def _ids(groups: _Groups) -> list[list[int]]:
    return [[id(parameter) for parameter in group] for group in groups]
