"""What a metric has beside its states: the metrics and networks inside it, and its settings as text."""

import hashlib
from collections.abc import Collection, Mapping, Set
from enum import Enum
from functools import cache, partial
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ...common.nested import children, leaves
from ...common.optional import require
from ...distributed.exchange.wire import digest
from ..core.arguments import as_text
from .special import is_torchmetrics_own

# A collection notes these as it goes.
_OF_A_COLLECTION = ("_enable_compute_groups", "_groups", "_groups_checked", "_state_is_copy")
_MAY_DIFFER_BY_RANK = ("verbose", "validate_args")
_LIBRARIES = ("torch", "torchmetrics")
_LONGEST_TEXT = 80
# What is in these is shared with the rest of the program, or is read by value.
_NOT_OBJECTS = (type, ModuleType, Logger, Enum, partial, torch.Tensor)


def torchmetrics() -> Any:
    return require("torchmetrics", feature="from_torchmetrics", install="pip install torchmetrics")


@cache
def bookkeeping() -> frozenset[str]:
    """The attributes that any metric has, whatever its class."""
    bare = type("Bare", (torchmetrics().Metric,), {"update": lambda self: None, "compute": lambda self: None})
    return frozenset([*vars(bare()), "sync", "unsync", *_OF_A_COLLECTION])


def attributes_of(module: Module) -> dict[str, Any]:
    """With its submodules and buffers. Not through ``getattr``, which a wrapper hands on."""
    own, ignored = vars(module), bookkeeping()
    named = own | own["_modules"] | own["_buffers"] | own["_parameters"]
    return {name: value for name, value in named.items() if name not in ignored}


def modules_in(root: Module) -> dict[str, Module]:
    """Each once, by the way to it. They may also be in plain lists and dicts."""
    found: dict[int, tuple[str, Module]] = {}

    def visit(path: str, value: Any) -> None:
        if not isinstance(value, Module):
            inside = children(value) or []
        elif found.setdefault(id(value), entry := (path, value)) is entry:
            inside = attributes_of(value).items()
        else:
            return
        for key, child in inside:
            visit(f"{path}{key}.", child)

    visit("", root)
    return dict(found.values())


def metrics_in(root: Module) -> dict[str, Any]:
    base = torchmetrics().Metric
    return {path: each for path, each in modules_in(root).items() if isinstance(each, base)}


def is_network(value: Any) -> bool:
    """A module that is no metric, and holds none."""
    return isinstance(value, Module) and not metrics_in(value)


def has_users_code(module: Module) -> bool:
    """In its class, or in a function among its attributes."""
    if not (is_torchmetrics_own(module) or type(module) in (torch.nn.ModuleList, torch.nn.ModuleDict)):
        return True
    values = (value for _, value in leaves(attributes_of(module)) if not isinstance(value, Module))
    functions = (value.func if isinstance(value, partial) else value for value in values if callable(value))
    homes = (str(getattr(function, "__module__", None)).partition(".")[0] for function in functions)
    return any(home not in _LIBRARIES for home in homes)


def settings_of(module: Module, states: Collection[str]) -> dict[str, str]:
    """What ranks and saved states must agree on. Functions and objects count by their names."""
    ignored = getattr(type(module), "ignored_arguments", ())
    ignored = {*states, *_MAY_DIFFER_BY_RANK, *([ignored] if isinstance(ignored, str) else ignored)}
    own = attributes_of(module).items()
    return {name: short_text(each) for name, each in own if not (name in ignored or name.endswith("device"))}


def short_text(value: Any) -> str:
    text = _text(value)
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}... with the digest {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def contents_of(module: Module, in_networks: bool) -> dict[str, Any]:
    """For each attribute, something that stays equal for as long as nothing in it is changed in place.

    Inner metrics speak for themselves. The buffers of networks count only if asked for, since training may
    change them between batches.
    """
    # The objects that torchmetrics keeps, such as tokenizers, have caches.
    in_objects = not is_torchmetrics_own(module)
    seen: set[int] = set()

    def read(part: Any) -> Any:
        if (inside := children(part)) is not None:
            return [(key, read(child)) for key, child in inside]
        if isinstance(part, Set):
            return frozenset(part)
        if isinstance(part, Module):
            return read([*part.buffers()]) if in_networks and is_network(part) else None
        is_object = hasattr(part, "__dict__") and not isinstance(part, _NOT_OBJECTS)
        if in_objects and is_object and id(part) not in seen:
            seen.add(id(part))
            return read(vars(part))
        return _text(part)

    return {name: read(each) for name, each in (_containers_in_class(module) | attributes_of(module)).items()}


def _containers_in_class(module: Module) -> dict[str, Any]:
    """A list in a user's class could collect samples too."""
    bases = (base for base in type(module).__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES)
    named = {name: each for base in bases for name, each in vars(base).items() if not name.startswith("__")}
    return {name: each for name, each in named.items() if isinstance(each, list | dict | set | torch.Tensor)}


def _text(value: Any) -> str:
    if (text := as_text(value)) is not None:
        return text
    if isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, torch.nn.Parameter):
        is_numeric = isinstance(value, torch.Tensor) or value.dtype.kind in "biuf"
        return digest(torch.as_tensor(value).cpu()) if is_numeric else _text(value.tolist())
    if isinstance(value, partial):
        return f"{_text(value.func)}{_text([*value.args, *value.keywords.items()])}"
    if isinstance(value, Mapping | Set):
        return f"[{', '.join(sorted(map(_text, value.items() if isinstance(value, Mapping) else value)))}]"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    return getattr(value, "__name__", None) or type(value).__name__
