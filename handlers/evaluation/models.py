"""Finds the models that an evaluator's step refers to."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from ignite.engine import Engine
from torch.nn import Module

from ..engine import internals

# How many functions and objects may lie between the step and a model. Dicts and lists do not count.
_MOST_HOPS = 4
# What is longer, or lies further, is data.
_MOST_ITEMS = 256
_MOST_VALUES = 50_000

_Named = Iterable[tuple[str, Any]]


def models_behind(evaluator: Engine) -> dict[str, Module]:
    """By how the step spells them, such as ``nets['generator']``, which is the same on all ranks."""
    roots = [("the step", internals.step_of(evaluator)), ("engine", evaluator)]
    queue = deque((name, value, _MOST_HOPS) for name, value in roots)
    seen, models = set(), {}
    while queue and len(seen) < _MOST_VALUES:
        name, value, hops = queue.popleft()
        if id(value) in seen or isinstance(value, torch.Tensor | Number | str | bytes | None):
            continue
        seen.add(id(value))
        if isinstance(value, Module):
            models[name] = value
        if isinstance(value, dict | list | tuple | deque):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            queue += ((f"{name}[{_label(key)}]", item, hops) for key, item in islice(items, _MOST_ITEMS))
        elif hops:
            queue += ((inner, referent, hops - 1) for inner, referent in _referents(name, value))
    return models


def _label(key: Any) -> str:
    """The text of an object may hold its address, which differs between ranks."""
    return repr(key) if type(key).__repr__ is not object.__repr__ else type(key).__name__


def _referents(name: str, holder: Any) -> _Named:
    if isinstance(holder, partial):
        arguments = {f"{name}.args[{index}]": value for index, value in enumerate(holder.args)}
        return {name: holder.func, **arguments, **holder.keywords}.items()
    if isinstance(holder, MethodType):
        return [(name, holder.__func__), ("self", holder.__self__)]
    if isinstance(holder, FunctionType):
        return _used_by(holder)
    if isinstance(holder, ModuleType | type):
        return []
    attributes = dict(vars(holder)) if type(holder).__dictoffset__ else {}
    for slot in getattr(type(holder), "__slots__", ()):
        with suppress(AttributeError):
            attributes[slot] = object.__getattribute__(holder, slot)
    # The private side of these holds handlers and hooks, which the step does not use.
    is_public_only = isinstance(holder, Engine | Module)
    return [
        (f"{name}.{key}", each) for key, each in attributes.items() if not (is_public_only and key[0] == "_")
    ]


def _used_by(function: FunctionType) -> _Named:
    inner = inspect.unwrap(function)
    function = inner if isinstance(inner, FunctionType) else function
    code, names = function.__code__, sorted(set(_names_in(function.__code__)))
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
