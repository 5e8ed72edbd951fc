"""ignite has a module for each metric, and instep one for each family. This makes ignite's paths work too."""

import sys
from collections.abc import Mapping
from inspect import isclass, isfunction
from typing import Any

import ignite.metrics.regression  # noqa: F401

from ...common.ignite_paths import offer_at


def offer_at_ignites_paths(ours: Mapping[str, Any]) -> None:
    """Each class and function of ignite's metrics imports from its path: ours, or else ignite's own."""
    for path, module in sorted(sys.modules.copy().items()):
        if f"{path}.".startswith("ignite.metrics."):
            theirs = {name: value for name, value in vars(module).items() if _is_of_metrics(value)}
            names = {name: ours.get(name, value) for name, value in theirs.items()}
            # A module can be found only below one that has a __path__.
            offer_at(path, names | {"__path__": []} if hasattr(module, "__path__") else names)


def _is_of_metrics(value: Any) -> bool:
    homes = ("ignite.metrics.", "ignite.exceptions")
    return (isclass(value) or isfunction(value)) and value.__module__.startswith(homes)
