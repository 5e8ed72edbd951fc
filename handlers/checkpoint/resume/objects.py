"""The user's objects with their saved states, which a resume loads twice."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ....common.nested import map_tensors, spell
from .. import payload
from .freezing import replay_freezing
from .param_groups import Regrouping
from .schedulers import fitted_to_groups, replay_lambdas
from .settings import Script


class SavedObjects:
    """``pairs`` has each object and this rank's state of it, by place."""

    def __init__(
        self,
        pairs: Mapping[str, tuple[Any, Any]],
        objects: Mapping[str, Any],
        record: Mapping[str, Any],
        script: Script,
    ) -> None:
        self._pairs, self._script, self._groups = dict(pairs), script, record.get("groups", {})
        self._frozen, self._lambdas = record.get("frozen", {}), record.get("lambdas", {})
        self._regroupings: dict[str, Regrouping] = {}
        for place in pairs:
            self._plan_groups(place, objects)

    def follow(self, objects: Mapping[str, Any]) -> None:
        """A repeated handler may have put a new object in ``to_save``, such as another optimizer."""
        for keys, each in payload.objects_in(objects):
            if (place := spell(keys)) in self._pairs and each is not self._pairs[place][0]:
                self._pairs[place] = each, self._pairs[place][1]
                self._plan_groups(place, objects)

    def load(self, *, is_last: bool) -> None:
        for place, (each, state) in self._pairs.items():
            if not is_last:
                state = _copy_for(each, state)
            if place in self._regroupings:
                state = self._regroupings[place].regroup(state)
            elif isinstance(each, LRScheduler) and hasattr(each, "optimizer"):
                state = self._for_scheduler(place, each, state, is_last)
            payload.load(each, state)
            if isinstance(each, Module) and place in self._frozen:
                replay_freezing(each, self._frozen[place], self._script)
        if is_last:
            for regrouping in self._regroupings.values():
                regrouping.warn_of_dropped()

    def renumbered(self, hyperparameters: Mapping[str, str]) -> Mapping[str, str]:
        """The saved ones, by the numbers that their parameter groups have now."""
        for regrouping in self._regroupings.values():
            hyperparameters = regrouping.renumbered(hyperparameters)
        return hyperparameters

    def _plan_groups(self, place: str, objects: Mapping[str, Any]) -> None:
        if isinstance(each := self._pairs[place][0], Optimizer) and place in self._groups:
            self._regroupings[place] = Regrouping(place, each, self._groups[place], objects, self._script)

    def _for_scheduler(self, place: str, scheduler: Any, state: Any, is_last: bool) -> Any:
        # Or torch would warn that the optimizer has yet to step, if the scheduler's step comes first now.
        scheduler.optimizer._opt_called = True
        regroupings = (each for each in self._regroupings.values() if each.optimizer is scheduler.optimizer)
        if (sources := next((each.sources for each in regroupings), None)) is not None:
            return fitted_to_groups(state, scheduler.state_dict(), sources)
        if place in self._lambdas and hasattr(scheduler, "lr_lambdas"):
            replay_lambdas(place, scheduler.lr_lambdas, self._lambdas[place], is_last)
            return {**state, "lr_lambdas": state["lr_lambdas"][: len(scheduler.lr_lambdas)]}
        return state


def _copy_for(each: Any, state: Any) -> Any:
    """Many objects keep the lists and tensors that they load, and handlers would change the saved state.

    A model copies what it loads, and an optimizer's tensors are large and change only when it steps.
    """
    if isinstance(each, Module):
        return state
    return map_tensors(lambda tensor: tensor, state) if isinstance(each, Optimizer) else copy.deepcopy(state)
