"""The keys "name:Kind" under which statistics cross ranks and are saved."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from .base import Statistic
from .counts import Count, Histogram
from .extremes import Max, Min
from .flags import Invalid, NaNs, Suspect
from .samples import Samples
from .sums import Sum

_OURS = {kind.__name__: kind for kind in (Count, Histogram, Invalid, Max, Min, NaNs, Samples, Sum, Suspect)}


def key_of(name: str, kind: type[Statistic]) -> str:
    return f"{name}:{_stored_name(kind)}"


def name_of(key: str) -> str:
    return key.rpartition(":")[0]


def kind_of(key: str) -> Any:
    stored = key.rpartition(":")[2]
    if stored in _OURS:
        return _OURS[stored]
    # Of two classes with one name, the later has replaced the earlier, as in a notebook.
    if found := [kind for kind in _subclasses(Statistic) if _full_name(kind) == stored]:
        return found[-1]
    raise ValueError(f"The state holds the statistic {stored}, which this process has not defined")


@cache
def _stored_name(kind: type[Statistic]) -> str:
    """A subclass that changes only how terms go in is stored as its base."""
    for name, base in _OURS.items():
        if issubclass(kind, base) and all(
            getattr(kind, method, None) == getattr(base, method, None) for method in ("merge", "value")
        ):
            return name
    return _full_name(kind)


def _full_name(kind: type) -> str:
    # A spawned process has another name for the main module.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__name__}"


def _subclasses(kind: type) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
