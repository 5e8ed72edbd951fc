"""What tells one metric from another in an exchange. It is the same on every rank and machine."""

import inspect
import sys
from collections import Counter
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

# Each rank counts for itself, also where ranks are threads.
_built_at: ContextVar[WeakKeyDictionary[Any, Counter[str]]] = ContextVar("built_at")
_NOT_CONFIGURATION = {"self", "device", "group", "skip_unrolling", "metrics_result_mode", "check_compute_fn"}


def configuration(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """The constructor's plain arguments. Functions and objects have no text that all ranks share."""
    try:
        bound = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
    except TypeError:
        return {}
    bound.apply_defaults()
    named = {name: value for name, value in bound.arguments.items() if name not in ("args", "kwargs")}
    named |= bound.arguments.get("kwargs", {})
    return {
        name: _text(value)
        for name, value in named.items()
        if name not in _NOT_CONFIGURATION and _is_plain(value)
    }


def construction_site() -> str:
    """The module and line, outside this package, that is building a metric."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_part_of_a_metric(frame):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}, line {frame.f_lineno}"


def numbered(site: str, group: object) -> str:
    """Tells apart the metrics that one line builds for one group, in a loop say."""
    if (by_group := _built_at.get(None)) is None:
        _built_at.set(by_group := WeakKeyDictionary())
    # None, the default group, takes no weak reference. Nor does a bad group, which compute reports.
    counts = by_group.setdefault(group if type(group).__weakrefoffset__ else type(group), Counter())
    counts[site] += 1
    return f"{site}, number {counts[site]}"


def _is_part_of_a_metric(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith(f"{__package__}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    return repr(float(value)).removesuffix(".0") if isinstance(value, float) else repr(value)
