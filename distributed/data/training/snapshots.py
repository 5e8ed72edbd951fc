"""A stream's own state. It is taken after every batch, and stored only now and then."""

import copy
import pickle
from typing import Any

import numpy as np
import torch

from ....common.nested import is_plain_row, map_leaves

_ARRAY = "instep_numpy_array"


class Snapshot(bytes):
    """A pickle, which is the quickest copy. It stays in memory: `storable` replaces it."""


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def take(stream: Any) -> Snapshot:
    return Snapshot(pickle.dumps(stream.state_dict()))


def load(stream: Any, state: Any) -> None:
    """Takes a `Snapshot`, or what `storable` made of one."""
    if isinstance(state, Snapshot):
        stream.load_state_dict(pickle.loads(state))
    else:
        stream.load_state_dict(map_leaves(_as_it_was, copy.deepcopy(state), is_leaf=_is_array))


def storable(tree: Any) -> Any:
    """With each `Snapshot` opened, and no NumPy left for ``torch.load(weights_only=True)`` to refuse."""
    return map_leaves(_stored, tree, is_leaf=is_plain_row)


def _stored(leaf: Any) -> Any:
    if is_plain_row(leaf):
        return copy.copy(leaf)
    if isinstance(leaf, Snapshot):
        return storable(pickle.loads(leaf))
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(leaf.copy())}
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def _is_array(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {_ARRAY}


def _as_it_was(leaf: Any) -> Any:
    return leaf[_ARRAY].numpy() if _is_array(leaf) else leaf
