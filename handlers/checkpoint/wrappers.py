"""A model's state without the prefixes of DDP, DataParallel and torch.compile, at any depth.

A name or a state without them is called bare.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel


def unwrap(model: Module) -> Module:
    while name := _wrapped_as(model):
        model = model.get_submodule(name)
    return model


def bare_state(model: Module) -> Mapping[str, Any]:
    model = unwrap(model)
    return _renamed(model.state_dict(), lambda key: bare_name(model, key))


def load_bare_state(model: Module, state: Mapping[str, Any], **options: Any) -> None:
    model = unwrap(model)
    names = [*dict(model.named_modules(remove_duplicate=False)), *model.state_dict()]
    real_names = {bare_name(model, name): name for name in names}

    def real_name(key: str) -> str:
        return next((real_names[name] for name in spellings_of(key) if name in real_names), key)

    model.load_state_dict(_renamed(state, real_name), **options)


def spellings_of(key: str) -> tuple[str, ...]:
    """The bare names that a saved key may stand for. ignite leaves in the prefixes of a compiled model."""
    return key, key.replace("_orig_mod.", ""), re.sub(r"_orig_mod\.(module\.)?", "", key)


def bare_name(model: Module, name: str) -> str:
    """Follows the modules, since a user's own part may be called "module" too."""
    parts = []
    holder: Module | None = model
    for part in name.split("."):
        if holder is None or part != _wrapped_as(holder):
            parts.append(part)
        # The modules of a TorchScript model have no `get`.
        holder = holder._modules[part] if holder is not None and part in holder._modules else None
    return ".".join(parts)


def _wrapped_as(module: Module) -> str | None:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> Mapping[str, Any]:
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    # It holds each module's version, by which old states are converted when they load.
    if (metadata := getattr(state, "_metadata", None)) is not None:
        vars(renamed)["_metadata"] = OrderedDict((rename(key), value) for key, value in metadata.items())
    return renamed
