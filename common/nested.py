"""The one walk over values in nested dicts, lists and tuples."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch

Keys = tuple[Any, ...]
"""The keys and indices that lead to a value."""

IsLeaf = Callable[[Any], bool] | None
"""Picks containers that are to be taken whole."""

_CONTAINERS = (list, tuple, deque, Mapping)
_SCALARS = {bool, int, float, str, type(None)}


def children(value: Any, is_leaf: IsLeaf = None) -> list[tuple[Any, Any]] | None:
    """The keys and values in a container. None for a leaf."""
    if not isinstance(value, _CONTAINERS) or (is_leaf is not None and is_leaf(value)):
        return None
    return list(value.items() if isinstance(value, Mapping) else enumerate(value))


def walk(tree: Any, is_leaf: IsLeaf = None, keys: Keys = ()) -> Iterator[tuple[Keys, Any, bool]]:
    """Each value, with its keys and whether it is a leaf. A container comes before what it holds."""
    inside = children(tree, is_leaf)
    yield keys, tree, inside is None
    for key, child in inside or ():
        yield from walk(child, is_leaf, (*keys, key))


def leaves(tree: Any, is_leaf: IsLeaf = None, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    return ((inner, value) for inner, value, is_end in walk(tree, is_leaf, keys) if is_end)


def map_leaves(
    function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None, plain: bool = False
) -> Any:
    """A new tree of ``function(leaf, *the leaves at its place in the others)``.

    Containers keep their types, or with ``plain`` become dicts and lists.
    """
    if (inside := children(tree, is_leaf)) is None:
        return function(tree, *others)
    mapped = {
        key: map_leaves(function, child, *(other[key] for other in others), is_leaf=is_leaf, plain=plain)
        for key, child in inside
    }
    if plain:
        return mapped if isinstance(tree, Mapping) else list(mapped.values())
    if isinstance(tree, MutableMapping | MutableSequence):
        rebuilt = _own_copy(tree)
        for key, child in inside:
            if mapped[key] is not child:
                rebuilt[key] = mapped[key]
        return rebuilt
    if all(mapped[key] is child for key, child in inside):
        return tree
    return mapped if isinstance(tree, Mapping) else getattr(tree, "_make", type(tree))(mapped.values())


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def is_plain_row(value: Any) -> bool:
    """For ``is_leaf``. A generator's state is a row of hundreds of numbers, which is slow to walk."""
    return type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value))


def spell(keys: Keys) -> str:
    """As in Python: ``['model'][0]``."""
    return "".join(f"[{key!r}]" for key in keys)


def _own_copy(container: Any) -> Any:
    """Keeps attributes too, such as the versions in a model's state."""
    twin = copy.copy(container)
    # Any other mapping has its items in an attribute, which a plain copy shares with the original.
    if not isinstance(container, dict | list | deque):
        for name, value in list(getattr(twin, "__dict__", {}).items()):
            if isinstance(value, MutableMapping | list):
                vars(twin)[name] = _own_copy(value)
    return twin
