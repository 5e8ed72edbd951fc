"""The parameters of the user's objects, by names that are the same on all ranks and in the next run."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ....common.nested import spell
from ..payload import objects_in
from ..wrappers import bare_name, unwrap

T = TypeVar("T")


def of_kind(objects: Mapping[str, Any], kind: type[T]) -> dict[str, T]:
    """By their places, such as ``['model']``."""
    return {spell(place): each for place, each in objects_in(objects) if isinstance(each, kind)}


def parameters_of(model: Module) -> dict[str, torch.Tensor]:
    named = Module.named_parameters(model, remove_duplicate=False)
    return {bare_name(model, name): parameter for name, parameter in named}


def modes_of(model: Module) -> dict[str, Module]:
    """Its parts, by the names of their ``training`` flags. Its own is ".training"."""
    model = unwrap(model)
    # torch.jit.freeze removes the flag.
    parts = ((name, part) for name, part in model.named_modules() if hasattr(part, "training"))
    return {f"{bare_name(model, name)}.training": part for name, part in parts}


def model_parameters(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A shared parameter is there under each of its names."""
    return {
        f"{place}.{name}": parameter
        for place, model in of_kind(objects, Module).items()
        for name, parameter in parameters_of(model).items()
    }


def all_parameters(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Also those that are known only by their place in an optimizer."""
    return model_parameters(objects) | {
        f"{place}.param_groups[{number}][{index}]": parameter
        for place, optimizer in of_kind(objects, Optimizer).items()
        for number, group in enumerate(optimizer.param_groups)
        for index, parameter in enumerate(group["params"])
    }


def first_names(parameters: Mapping[str, torch.Tensor]) -> dict[int, str]:
    """By each parameter's id."""
    return {id(parameter): name for name, parameter in reversed(list(parameters.items()))}


def optimized_by(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
