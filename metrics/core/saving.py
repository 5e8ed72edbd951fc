"""The format of a metric's ``state_dict``."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_VERSION = 1
_VERSION_KEY = "instep_metric_version"


def save(name: str, configuration: Mapping[str, str], content: Any) -> "OrderedDict[str, Any]":
    return OrderedDict(
        {_VERSION_KEY: _VERSION, "metric": name, "configuration": dict(configuration), "content": content}
    )


def load(name: str, configuration: Mapping[str, str], state_dict: Any) -> Any:
    """Returns the content, if it was saved by a metric like this one."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}")
    if _VERSION_KEY not in state_dict:
        raise ValueError(
            f"{name} cannot load this state: no instep metric saved it. Its keys are {list(state_dict)}."
        )
    if state_dict[_VERSION_KEY] != _VERSION:
        raise ValueError(f"This state has version {state_dict[_VERSION_KEY]}. Upgrade instep to load it.")
    if state_dict["metric"] != name:
        raise ValueError(f"{name} cannot load the state of {state_dict['metric']}")
    # An argument that only one side knows was added or removed between releases.
    for argument, saved in state_dict["configuration"].items():
        if configuration.get(argument, saved) != saved:
            raise ValueError(
                f"The saved {name} had {argument}={saved}, but this one has {configuration[argument]}"
            )
    return state_dict["content"]
