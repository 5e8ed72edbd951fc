"""Which parameters train. The run's changes are replayed, and one that the script has made since wins."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from .parameters import of_kind, parameters_of
from .settings import Script, Settings, settings_now


def capture_frozen(objects: Mapping[str, Any], script: Script) -> dict[str, Any]:
    return {
        place: {"start": _frozen(script.settings_of(model)), "now": _frozen(settings_now(model))}
        for place, model in of_kind(objects, Module).items()
    }


def replay_freezing(model: Module, saved: Mapping[str, list[str]], script: Script) -> None:
    at_start, at_save, scripted = set(saved["start"]), set(saved["now"]), script.settings_of(model)
    for name, parameter in parameters_of(model).items():
        is_left_to_the_run = scripted.get(name) == (name not in at_start)
        if is_left_to_the_run and parameter.requires_grad == (name in at_save):
            parameter.requires_grad_(name not in at_save)


def _frozen(settings: Settings) -> list[str]:
    return [name for name, requires_grad in settings.items() if not requires_grad]
