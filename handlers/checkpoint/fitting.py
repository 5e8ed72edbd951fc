"""Gives a saved state's tensors the sharding of the object that is to load them. It does not communicate."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from torch.nn import Module
from torch.optim import Optimizer

from ...common.nested import Keys, leaves, map_leaves
from ...distributed.backends.torch.dtensors import is_dtensor
from ...distributed.backends.torch.resharding import Box, overlaps
from ...distributed.backends.torch.sharding import empty_beside
from . import payload
from .stores.sharded import StoredTensor, fill
from .wrappers import bare_state, spellings_of


def fitted_to(each: Any, state: Any, among_sharded: bool, parameters: Sequence[Any] | None = None) -> Any:
    """Returns ``state`` with its tensors sharded as ``each`` needs them.

    ``among_sharded`` says that some object that is loaded with this one is known to hold DTensors.
    ``parameters`` are an optimizer's, in their saved order, if that may not be their present one.
    """
    templates: Mapping[Keys, Any] = {}
    if isinstance(each, Optimizer) and payload.is_sharded(each):
        present = list(chain(*(group["params"] for group in each.param_groups)))
        templates = _of_optimizer(state, present if parameters is None else parameters)
    elif isinstance(each, Module) and payload.is_sharded(each):
        own = bare_state(each)
        templates = {
            (key,): next((own[name] for name in spellings_of(key) if name in own), None) for key in state
        }
    elif isinstance(each, Engine):
        # Its state_dict would raise for a key that a handler has yet to set.
        templates = dict(leaves({key: getattr(each.state, key, None) for key in each.state_dict_user_keys}))
    elif _can_be_asked(each):
        tensors = [leaf for _, leaf in leaves(state) if isinstance(leaf, StoredTensor | torch.Tensor)]
        if any(among_sharded or getattr(leaf, "was_dtensor", False) for leaf in tensors):
            templates = dict(leaves(each.state_dict()))
    return fitted(state, templates)


def fitted(state: Any, templates: Mapping[Keys, Any]) -> Any:
    """Where ``templates`` has a DTensor at a tensor's place, it is sharded like that. Any other is whole."""
    templates = {keys: template for keys, template in templates.items() if is_dtensor(template)}
    if not (templates or any(isinstance(leaf, StoredTensor) for _, leaf in leaves(state))):
        return state
    places, to_read = (keys for keys, _ in leaves(state)), {}

    def fit(leaf: Any) -> Any:
        template = templates.get(next(places))
        if not isinstance(leaf, StoredTensor):
            is_whole = type(leaf) in (torch.Tensor, torch.nn.Parameter)
            return _own_part(leaf, template) if is_whole and template is not None else leaf
        # Tied weights are read once.
        key = leaf.entry, None if template is None else (template.device_mesh, template.placements)
        if key not in to_read:
            to_read[key] = leaf, _empty(leaf.entry.shape, leaf.entry.dtype, template)
        return to_read[key][1]

    state = map_leaves(fit, state)
    fill(to_read.values())
    return state


def _can_be_asked(each: Any) -> bool:
    """To ask a metric for its state takes all ranks, and to ask a loader may start it."""
    is_known = isinstance(each, Module | Optimizer | Metric)
    return hasattr(each, "state_dict") and not (is_known or payload.is_loader(each))


def _of_optimizer(state: Any, parameters: Sequence[Any]) -> dict[Keys, Any]:
    """Its state is sharded like the parameter that it is for, but for counts of steps and the like."""
    saved_keys = chain(*(group["params"] for group in state.get("param_groups", ())))
    by_key, templates = dict(zip(saved_keys, parameters, strict=False)), {}
    for keys, leaf in leaves(state.get("state", {}), keys=("state",)):
        if (parameter := by_key.get(keys[1])) is None or keys[-1] == "step":
            continue
        if isinstance(leaf, StoredTensor):
            follows = leaf.was_dtensor or leaf.entry.shape == parameter.shape
        else:
            follows = isinstance(leaf, torch.Tensor) and leaf.ndim == parameter.ndim
        if follows:
            templates[keys] = parameter
    return templates


def _empty(shape: Sequence[int], dtype: torch.dtype, template: Any) -> torch.Tensor:
    if template is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return empty_beside(template, shape, dtype)


def _own_part(whole: torch.Tensor, template: Any) -> torch.Tensor:
    target = _empty(whole.shape, whole.dtype, template)
    for _, source, destination in overlaps(target, [Box((0,) * whole.ndim, tuple(whole.shape))]):
        destination.copy_(source.of(whole.detach()))
    return target
