"""torch's schedulers keep lists with an entry for each parameter group, which must follow the groups."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from .parameters import of_kind

_BY_GROUP = {"base_lrs", "_last_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums", "lr_lambdas"}


def capture_lambdas(objects: Mapping[str, Any]) -> dict[str, list[int]]:
    """Functions are not saved. But for each group, this is the first that has the same function."""
    return {
        place: [functions.index(function) for function in functions]
        for place, scheduler in of_kind(objects, LRScheduler).items()
        if (functions := getattr(scheduler, "lr_lambdas", None))
    }


def replay_lambdas(place: str, functions: list[Any], saved: Sequence[int], is_last_load: bool) -> None:
    """A function that the run added comes back if another group has it, or if a handler adds it again."""
    del functions[len(saved) :]
    while len(functions) < len(saved) and saved[len(functions)] < len(functions):
        functions.append(functions[saved[len(functions)]])
    if is_last_load and len(functions) < len(saved):
        warnings.warn(
            f"The saved run added a function to to_save{place}.lr_lambdas, which cannot be saved, so group "
            f"{len(functions)} now follows that of the group before it. Append it in a handler of STARTED "
            "too, or add the group and its function before trainer.run.",
            stacklevel=1,
        )
        functions += functions[-1:] * (len(saved) - len(functions))


def fitted_to_groups(saved: Mapping[str, Any], own: Mapping[str, Any], sources: Sequence[int | None]) -> Any:
    """The ``saved`` state for groups that the script has changed. A new one keeps its ``own`` entries."""
    state = dict(saved)
    for key in _BY_GROUP & saved.keys() & own.keys():
        entries = (
            own[key][number : number + 1] if source is None else saved[key][source : source + 1]
            for number, source in enumerate(sources)
        )
        state[key] = [entry for each in entries for entry in each]
    if "_schedulers" in saved:
        inner = zip(saved["_schedulers"], own["_schedulers"], strict=True)
        state["_schedulers"] = [fitted_to_groups(*pair, sources) for pair in inner]
    return state
