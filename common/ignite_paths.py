"""Makes ignite's module paths work for our names, which are laid out in other files."""

import importlib
import pkgutil
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Twins(MetaPathFinder, Loader):
    """Supplies an empty module for each path that has no file, so that the import system knows of it."""

    def __init__(self) -> None:
        self.paths: set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in self.paths else None

    def exec_module(self, module: ModuleType) -> None:
        pass


_twins = _Twins()
sys.meta_path.append(_twins)


def offer_at(ignite_module: str, names: Mapping[str, Any]) -> None:
    """Puts the names into our module of that path. One that it defines itself stays."""
    path = ignite_module.replace("ignite", "instep", 1)
    _twins.paths.add(path)
    module = importlib.import_module(path)
    for name, value in names.items():
        vars(module).setdefault(name, value)


def mirror_package(ignite_package: str, ours: Mapping[str, Any]) -> None:
    """Offers the public names of all its modules. Where one is among ``ours``, that is taken."""
    package = importlib.import_module(ignite_package)
    found = pkgutil.iter_modules(package.__path__, f"{ignite_package}.")
    for module in (package, *(importlib.import_module(each.name) for each in found)):
        offer_at(module.__name__, {name: ours.get(name, value) for name, value in _own_names(module)})


def _own_names(module: ModuleType) -> list[tuple[str, Any]]:
    """Without what it has imported from other libraries."""
    public = ((name, value) for name, value in vars(module).items() if not name.startswith("_"))
    return [
        (name, value) for name, value in public if str(getattr(value, "__module__", "")).startswith("ignite.")
    ]
