"""Which parameters and layers train. The run's changes are replayed, and the script's since then win."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from .parameters import modes_of, of_kind, parameters_of
from .settings import Script, Settings, settings_now


def capture_frozen(objects: Mapping[str, Any], script: Script) -> dict[str, Any]:
    return {
        place: {"start": _frozen(script.settings_of(model)), "now": _frozen(settings_now(model))}
        for place, model in of_kind(objects, Module).items()
    }


def replay_freezing(model: Module, saved: Mapping[str, list[str]], script: Script) -> None:
    at_start, at_save, scripted = set(saved["start"]), set(saved["now"]), script.settings_of(model)
    left_to_the_run = {name for name, trains in scripted.items() if trains == (name not in at_start)}
    for name, parameter in parameters_of(model).items():
        if name in left_to_the_run and parameter.requires_grad == (name in at_save):
            parameter.requires_grad_(name not in at_save)
    # BatchNorm is frozen with eval(). A model that is in that mode as a whole has only been validated.
    if ".training" not in at_save:
        for name, part in modes_of(model).items():
            if name in left_to_the_run:
                part.training = name not in at_save


def _frozen(settings: Settings) -> list[str]:
    return [name for name, trains in settings.items() if not trains]
