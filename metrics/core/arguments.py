"""A constructor's arguments as text, by which ranks and saved states are compared. The texts are format."""

import inspect
from collections.abc import Mapping, Set
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import torch

from .overrides import is_ours

_ALWAYS_IGNORED = {"self", "device", "group", "skip_unrolling", "metrics_result_mode", "check_compute_fn"}
# Anything larger is data, and not a setting.
_MOST_ELEMENTS = 4096


def given_arguments(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that may identify a metric, by name."""
    signature = inspect.signature(cls.__init__)
    try:
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:
        return {}
    bound.apply_defaults()
    given, ignored = {}, _ignored_by(cls)
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if name in ignored:
            continue
        if kind is inspect.Parameter.VAR_KEYWORD:
            # Release 0.1.0 compared "kwargs" alone. Under another name, what is a user's own may differ.
            counted = value.keys() if name == "kwargs" else value.keys() & parameters_of_our_base(cls)
            given |= {key: each for key, each in value.items() if key in counted - ignored}
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            # They are taken to go to the base, whose names say which of them do not count.
            pairs = zip(parameters_of_our_base(cls), value, strict=False)
            given |= {
                f"{name}[{index}]": each for index, (key, each) in enumerate(pairs) if key not in ignored
            }
        else:
            given[name] = value
    return given


def as_text(value: Any) -> str | None:
    """None for functions and objects, which have no text that all ranks and runs share."""
    if value is None or isinstance(value, bool | int | str | Enum | torch.dtype):
        return repr(value)
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return as_text(value.tolist()) if _is_setting(value) else None
    if isinstance(value, Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, list | tuple) or (is_collection(value) and _is_setting(value)):
        texts = [as_text(item) for item in (value.items() if isinstance(value, Mapping) else value)]
        known = [text for text in texts if text is not None]
        if len(known) == len(texts):
            return f"[{', '.join(sorted(known) if isinstance(value, Set | Mapping) else known)}]"
    return None


def is_collection(value: Any) -> bool:
    """An array, a set, a dict or a range, also inside lists."""
    if isinstance(value, list | tuple):
        return any(map(is_collection, value))
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim > 0
    return isinstance(value, Mapping | Set | range)


def _ignored_by(cls: type) -> set[str]:
    lists = [vars(base).get("ignored_arguments", ()) for base in cls.__mro__]
    return _ALWAYS_IGNORED.union(*([names] if isinstance(names, str) else names for names in lists))


def parameters_of_our_base(cls: type) -> list[str]:
    base = next(each for each in cls.__mro__ if is_ours(each.__module__))
    return list(inspect.signature(base.__init__).parameters)[1:]


def _is_setting(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_fixed = not (value.requires_grad or value.is_meta or isinstance(value, torch.nn.Parameter))
        return is_fixed and value.layout == torch.strided and value.numel() <= _MOST_ELEMENTS
    # A long double has no plain form: tolist() gives it back.
    if isinstance(value, np.generic | np.ndarray):
        return value.size <= _MOST_ELEMENTS and value.dtype.char not in "gG"
    return len(value) <= _MOST_ELEMENTS
