"""Loading an optimizer or a scheduler overrules the script's hyperparameters, so the user is told."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ....common.nested import spell
from ..payload import objects_in
from .settings import GROUPS, HAS_HYPERPARAMETERS, Script, Settings, settings_now

_MOST_LISTED = 4


def capture_hyperparameters(objects: Mapping[str, Any], script: Script) -> dict[str, str]:
    """Those that the run started with, as far as they are known."""
    return _by_name(objects, lambda each: script.settings_of(each) if script.knows(each) else {})


def hyperparameters_now(objects: Mapping[str, Any]) -> dict[str, str]:
    return _by_name(objects, settings_now)


def warn_of_overruled(
    objects: Mapping[str, Any], script: Script, saved_start: Mapping[str, str], restored: Mapping[str, str]
) -> None:
    """After the handlers of RESUMED, which may have changed what was ``restored``."""
    now, overruled = hyperparameters_now(objects), {}
    changed = {_as_rate(name) for name, value in now.items() if value != restored.get(name)}
    for place, each in _holders(objects).items():
        if not any(name.startswith(f"{place}.") for name in saved_start):
            continue
        settings = script.settings_of(each)
        for key, wanted in settings.items():
            if (name := place + key) not in now or _as_rate(name) in changed:
                continue
            # So the next file too says what the run started with.
            settings[key] = started = saved_start.get(name, now[name])
            if wanted not in (now[name], started):
                text = f"to_save{name} is {wanted} in the script, but the saved run started with {started}"
                overruled.setdefault(_as_rate(name), f"{text}, and its {now[name]} is used")
    if texts := list(overruled.values()):
        if len(texts) > _MOST_LISTED:
            texts[_MOST_LISTED:] = [f"and so for {len(texts) - _MOST_LISTED} more"]
        warnings.warn(
            f"Checkpoint resumes with the saved hyperparameters: {'; '.join(texts)}. "
            "To change one, set it in a handler of Checkpoint.RESUMED.",
            stacklevel=1,
        )


def _by_name(objects: Mapping[str, Any], settings_of: Callable[[Any], Settings]) -> dict[str, str]:
    return {
        place + key: value
        for place, each in _holders(objects).items()
        for key, value in settings_of(each).items()
        if key != GROUPS
    }


def _holders(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {
        spell(place): each for place, each in objects_in(objects) if isinstance(each, HAS_HYPERPARAMETERS)
    }


def _as_rate(name: str) -> str:
    """A scheduler keeps the script's rate in ``initial_lr``."""
    return name.replace("['initial_lr']", "['lr']")
