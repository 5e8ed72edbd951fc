"""Makes ignite's module paths work for our names, which are laid out in other files."""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any


def offer_at(ignite_module: str, names: Mapping[str, Any]) -> None:
    """Puts the names into our module of that path. One that it defines itself stays."""
    module = _module_at(ignite_module.replace("ignite", "instep", 1))
    for name, value in names.items():
        vars(module).setdefault(name, value)


def _module_at(path: str) -> ModuleType:
    if path not in sys.modules:
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module_from_spec(ModuleSpec(path, loader=None))
        setattr(_module_at(parent), name, sys.modules[path])
    return sys.modules[path]
