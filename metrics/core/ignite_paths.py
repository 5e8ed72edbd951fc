"""ignite has a module for each metric, and instep one for each family. This makes ignite's paths work too."""

import sys
from collections.abc import Mapping
from typing import Any

import ignite.metrics.regression  # noqa: F401

from ...common.ignite_paths import offer_at


def offer_at_ignites_paths(ours: Mapping[str, Any]) -> None:
    """Makes each name importable from the module that ignite defines it in."""
    for path, module in list(sys.modules.items()):
        if path.startswith("ignite.metrics."):
            defined = {
                name for name, value in vars(module).items() if getattr(value, "__module__", 0) == path
            }
            if names := defined & ours.keys():
                offer_at(path, {name: ours[name] for name in names})
