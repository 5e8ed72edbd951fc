"""ignite has a module for each metric, and instep one for each family. This makes ignite's paths work too."""

import importlib
import sys
from types import ModuleType


def add_module_paths(package: str) -> None:
    """Makes each public name importable from the module that ignite defines it in."""
    for ours in (sys.modules[package], sys.modules[f"{package}.regression"]):
        theirs = _in_ignite(ours.__name__)
        # ignite exports some names only from these modules.
        places = [theirs, *map(_in_ignite, (f"{package}.metric", f"{package}.confusion_matrix"))]
        for name in ours.__all__:
            original = next((getattr(place, name) for place in places if hasattr(place, name)), None)
            if callable(original):
                path = original.__module__.replace("ignite.metrics", package)
                setattr(_module_at(path), name, getattr(ours, name))


def _in_ignite(path: str) -> ModuleType:
    return importlib.import_module(path.replace("instep", "ignite", 1))


def _module_at(path: str) -> ModuleType:
    if path not in sys.modules:
        parent, _, name = path.rpartition(".")
        sys.modules[path] = ModuleType(path)
        setattr(sys.modules[parent], name, sys.modules[path])
    return sys.modules[path]
