"""Finds the objects that a step or a handler refers to, such as models, without running the user's code."""

import inspect
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Number
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from ignite.engine import Engine
from torch.nn import Module

from ...common.protocols import RUN_ATTRIBUTE

# How many functions and objects may lie between a root and what is found. Dicts and lists do not count.
_MOST_HOPS = 4
# What is longer, or lies further, is data.
_MOST_ITEMS = 256
_MOST_VALUES = 50_000

# Hooks and handlers, which the step does not use.
_OF_THE_BASE = {
    Module: vars(Module()).keys(),
    Engine: {RUN_ATTRIBUTE, *(name for name in vars(Engine(lambda engine, batch: None)) if name[0] == "_")},
}
_LIBRARIES = ("builtins", "collections", "ignite", "instep", "numpy", "torch")

_Named = Iterable[tuple[str, Any]]


def reachable(roots: _Named, kind: type) -> Iterator[tuple[str, Any]]:
    """The objects of that kind that the roots refer to, nearest first."""
    return ((name, value) for name, value in values_behind(roots) if isinstance(value, kind))


def values_behind(
    roots: _Named, is_closed: Callable[[Any], bool] = lambda value: False
) -> Iterator[tuple[str, Any]]:
    """All that the roots refer to, nearest first, but for the attributes of what ``is_closed``."""
    queue = deque((name, value, _MOST_HOPS) for name, value in roots)
    seen, mentioned = set(), {"__call__", "forward"}
    while queue and len(seen) < _MOST_VALUES:
        name, value, hops = queue.popleft()
        if id(value) in seen:
            continue
        yield name, value
        if isinstance(value, torch.Tensor | Number | str | bytes | None):
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | deque):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            queue += ((f"{name}[{_label(key)}]", item, hops) for key, item in islice(items, _MOST_ITEMS))
        if hops and type(value) not in (dict, list, tuple) and not is_closed(value):
            queue += ((inner, each, hops - 1) for inner, each in _referents(name, value, mentioned))


def is_of_a_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def _label(key: Any) -> str:
    """The text of another object may differ between ranks, or be costly, as a parameter's is."""
    return repr(key) if isinstance(key, str | int | Enum) else type(key).__name__


def _referents(name: str, holder: Any, mentioned: set[str]) -> _Named:
    """``mentioned`` collects the names in the code so far. Of a class, only those members are followed."""
    if isinstance(holder, partial):
        arguments = {f"{name}.args[{index}]": value for index, value in enumerate(holder.args)}
        return {name: holder.func, **arguments, **holder.keywords}.items()
    if isinstance(holder, MethodType):
        return [(name, holder.__func__), ("self", holder.__self__)]
    if isinstance(holder, FunctionType):
        return _used_by(holder, mentioned)
    if isinstance(holder, ModuleType | type):
        return []
    attributes = dict(vars(holder)) if type(holder).__dictoffset__ else {}
    for base in type(holder).__mro__:
        for key in _OF_THE_BASE.get(base, ()):
            attributes.pop(key, None)
    return [(f"{name}.{key}", each) for key, each in (_members(holder, mentioned) | attributes).items()]


def _members(instance: Any, mentioned: set[str]) -> dict[str, Any]:
    """Its slots, and what its own classes have under the names that are mentioned, also by those."""
    bases = (base for base in type(instance).__mro__ if not is_of_a_library(base))
    members = ChainMap(*(dict(vars(base)) for base in bases))
    slots = {key for key, member in members.items() if isinstance(member, MemberDescriptorType)}
    taken: dict[str, Any] = {}
    while keys := sorted((slots | mentioned & members.keys()) - taken.keys()):
        for key in keys:
            taken[key] = member = _member(members[key], instance)
            if isinstance(member, FunctionType):
                mentioned.update(_names_in(member.__code__))
    return taken


def _member(member: Any, instance: Any) -> Any:
    """What stands behind it, found without running any of the user's code."""
    if isinstance(member, MemberDescriptorType):
        with suppress(AttributeError):
            return member.__get__(instance)
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _used_by(function: FunctionType, mentioned: set[str]) -> _Named:
    inner = inspect.unwrap(function)
    function = inner if isinstance(inner, FunctionType) else function
    code, names = function.__code__, sorted(set(_names_in(function.__code__)))
    mentioned.update(names)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A variable may have no value yet.
        with suppress(ValueError):
            used[name] = cell.cell_contents
    for prefix, holder in list(used.items()):
        if isinstance(holder, ModuleType | type):
            members = ((name, vars(holder).get(name)) for name in names)
            used |= {f"{prefix}.{name}": each for name, each in members if not inspect.isroutine(each)}
    defaults = zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    return [*used.items(), *defaults, *(function.__kwdefaults__ or {}).items()]


def _names_in(code: CodeType) -> Iterator[str]:
    """With those of its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
