"""Writes a page for each public name, and for each package a page that lists them."""

import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from sphinx.application import Sphinx
from sphinx.config import Config

FOLDER = "reference/api/generated"

# A name is listed under the first heading that has the module in which it is defined.
HEADINGS = {
    "Classification": ["metrics.classification"],
    "Regression": ["metrics.regression"],
    "Segmentation": ["metrics.segmentation"],
    "Object detection": ["metrics.detection"],
    "Images": ["metrics.vision", "metrics.gan"],
    "Text": ["metrics.nlp"],
    "Ranking": ["metrics.rec_sys"],
    "Distances": ["metrics.distances"],
    "Clustering": ["metrics.clustering"],
    "Fairness": ["metrics.fairness"],
    "Any task": ["metrics.general", "metrics.bridge"],
    "Weights, slices and confidence intervals": ["metrics.analysis", "common.results"],
    "For your own metric: inputs": ["metrics.core.inputs"],
    "For your own metric: statistics": ["metrics.statistics"],
    "For your own metric: exact arithmetic": ["metrics.exact", "metrics.row_sums"],
    "The base class, groups and arithmetic": ["metrics.core"],
    "Evaluation": ["handlers.evaluation", "handlers.predictions"],
    "Checkpoints": ["handlers.checkpoint", "handlers.every"],
    "Stopping": [
        "handlers.early_stopping",
        "handlers.engine.stopping",
        "handlers.preemption",
        "handlers.terminate_on_nan",
        "handlers.time_limit",
    ],
    "Logging": [
        "handlers.gpu_stats",
        "handlers.progress_bar",
        "handlers.rank_zero",
        "handlers.tensorboard",
        "handlers.text_log",
    ],
    "Data and models": ["distributed.data", "distributed.models"],
    "Errors and warnings": ["distributed.errors"],
    "Ranks and launching": ["distributed"],
    "Classes and functions": [""],
}


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("instep.")


def public_objects(config: Config) -> dict[str, Any]:
    """Each public object once, under its shortest path. What is re-exported from ignite is among them."""
    found: dict[int, tuple[str, Any]] = {}
    paths = [*config.api_packages, *config.api_extras]
    while paths:
        path = paths.pop(0)
        value = pkgutil.resolve_name(":".join(path.rsplit(".", 1)) if path.count(".") > 1 else path)
        if inspect.ismodule(value):
            paths += [f"{path}.{name}" for name in public_names(value)]
        elif inspect.isclass(value) or inspect.isfunction(value):
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def public_names(module: ModuleType) -> list[str]:
    """Its ``__all__``, or else what it defines itself."""
    own = (
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    )
    return getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]


def documented_members(cls: type, public: Sequence[Any]) -> dict[str, str]:
    """The directive for each member whose docstring is instep's, and is not on the page of a base class."""
    elsewhere = {owner for base in cls.__mro__[1:] if base in public for owner in base.__mro__}
    members, seen = {}, set()
    for owner in cls.__mro__:
        for name, member in vars(owner).items():
            is_property = isinstance(member, property | cached_property)
            is_method = inspect.isfunction(getattr(member, "__func__", member))
            if (is_property or is_method) and member.__doc__ and (name[0] != "_" or name == "__call__"):
                if name not in seen and is_ours(owner) and owner not in elsewhere:
                    members[name] = "autoproperty" if is_property else "automethod"
                seen.add(name)
    return members


def page_of_object(path: str, value: Any, ours: dict[str, Any]) -> Iterator[str]:
    module, _, name = path.rpartition(".")
    yield from title(name, "=")
    yield f".. currentmodule:: {module}\n"
    if not inspect.isclass(value):
        yield f".. autofunction:: {name}"
        return
    yield f".. autoclass:: {name}\n"
    bases = [each for base in value.__mro__[1:] for each in ours if ours[each] is base]
    if bases:
        links = " and ".join(f":class:`~{each}`" for each in bases)
        yield f"   .. seealso:: {links}, for inherited arguments and methods.\n"
    for member, directive in documented_members(value, list(ours.values())).items():
        yield f"   .. {directive}:: {member}"


def page_of_package(package: str, objects: dict[str, Any]) -> Iterator[str]:
    yield from title(package, "=")
    yield f".. automodule:: {package}\n\n.. currentmodule:: None\n"
    paths = sorted((path for path in objects if path.startswith(f"{package}.")), key=short_name_in_any_case)
    ours = [path for path in paths if is_ours(objects[path])]
    for heading in HEADINGS:
        if listed := [path for path in ours if heading_of(objects[path]) == heading]:
            yield from title(heading, "-")
            yield ".. autosummary::\n   :nosignatures:\n"
            yield from (f"   ~{path}" for path in listed)
            yield ""
    if theirs := [path for path in paths if path not in ours]:
        yield from title("Re-exported from ignite", "-")
        yield "These are ignite's own objects, unchanged. ignite's manual describes them.\n"
        yield ", ".join(f"``{path.rpartition('.')[2]}``" for path in theirs) + "\n"
    yield ".. toctree::\n   :hidden:\n"
    yield from (f"   {path}" for path in ours)


def short_name_in_any_case(path: str) -> str:
    return path.rpartition(".")[2].lower()


def heading_of(value: Any) -> str:
    module = value.__module__.removeprefix("instep.")
    return next(heading for heading, modules in HEADINGS.items() if module.startswith(tuple(modules)))


def title(text: str, underline: str) -> list[str]:
    return [text, underline * len(text), ""]


def write_pages(app: Sphinx) -> None:
    objects = public_objects(app.config)
    ours = {path: value for path, value in objects.items() if is_ours(value)}
    pages = {package: page_of_package(package, objects) for package in app.config.api_packages}
    pages |= {path: page_of_object(path, value, ours) for path, value in ours.items()}

    folder = Path(app.srcdir, FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    for file in folder.glob("*.rst"):
        if file.stem not in pages:
            file.unlink()
    for name, lines in pages.items():
        file, text = folder / f"{name}.rst", "\n".join(lines) + "\n"
        # Sphinx reads a page again if it has been written, so an unchanged one is left alone.
        if not file.exists() or file.read_text(encoding="utf-8") != text:
            file.write_text(text, encoding="utf-8")


class Default:
    """A default value as one would write it, where its repr would be in angle brackets."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        if isinstance(self.value, Enum):
            return f"{type(self.value).__name__}.{self.value.name}"
        if isinstance(self.value, tuple):
            return repr(tuple(map(Default, self.value)))
        if not repr(self.value).startswith("<"):
            return repr(self.value)
        name = getattr(self.value, "__name__", f"{type(self.value).__name__}()")
        return "..." if name.startswith(("<", "_", "object(")) else name


def shown(default: Any) -> Any:
    return default if default is inspect.Parameter.empty else Default(default)


def plain_signature(app: Sphinx, what: str, name: str, value: Any, *_: Any) -> tuple[str, None] | None:
    """Names and defaults only. A class has its constructor's, where autodoc would prefer ``__new__``."""
    if name in app.config.api_not_constructed:
        return "", None
    has_constructor = inspect.isclass(value) and inspect.isfunction(value.__init__)
    function = value.__init__ if has_constructor else value
    if not inspect.isfunction(function):
        return None
    parameters = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)), None


def keep_colons(app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """napoleon takes a property's first line for "type: text", so it is given an empty type."""
    if what == "property" and lines:
        lines[0] = f": {lines[0]}"


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_config_value("api_packages", [], "env")
    app.add_config_value("api_extras", [], "env")
    app.add_config_value("api_not_constructed", [], "env")
    app.connect("autodoc-process-docstring", keep_colons, priority=100)
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-signature", plain_signature)
    return {"parallel_read_safe": True}
