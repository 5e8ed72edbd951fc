"""The keys "name:Kind" under which statistics cross ranks and are saved."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

from .base import Statistic
from .counts import Count, Histogram
from .extremes import Max, Min
from .flags import Invalid, NaNs, Suspect
from .samples import Samples
from .sums import Sum

Kind = TypeVar("Kind", bound=type[Statistic])

_OURS: dict[str, Any] = {
    kind.__name__: kind for kind in (Count, Histogram, Invalid, Max, Min, NaNs, Samples, Sum, Suspect)
}
_READ_A_STATE = ("merge", "value")
# Of two classes with one name, the one last in use has replaced the other, as in a notebook.
_in_use: dict[str, type[Statistic]] = dict(_OURS)


def stored_by_name(kind: Kind) -> Kind:
    """For a statistic of ours that is defined elsewhere, so that its file is no part of the format."""
    _OURS[kind.__name__] = _in_use[kind.__name__] = kind
    return kind


def key_of(name: str, kind: type[Statistic]) -> str:
    if _OURS.get(stored := kind.__name__) is not kind and (stored := _stored_name(kind)) not in _OURS:
        _in_use[stored] = kind
    return f"{name}:{stored}"


def name_of(key: str) -> str:
    return key.rpartition(":")[0]


def kind_of(key: str) -> Any:
    if (stored := key.rpartition(":")[2]) in _in_use:
        return _in_use[stored]
    # A rank without samples has never called terms.
    defined = [kind for kind in _subclasses(Statistic) if not inspect.isabstract(kind)]
    if found := [kind for kind in defined if _stored_name(kind) == stored]:
        return found[-1]
    raise ValueError(
        f"The state holds the statistic {stored}, which this process has not defined. "
        "Define its class at the top level of a module."
    )


def _stored_name(kind: type[Statistic]) -> str:
    """A subclass that changes only how terms go in is stored as its base."""
    methods = [getattr(kind, method, None) for method in _READ_A_STATE]
    for name, base in _OURS.items():
        if issubclass(kind, base) and methods == [getattr(base, method, None) for method in _READ_A_STATE]:
            return name
    # A spawned process has another name for the main module.
    name = f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__name__}"
    return "".join([name, *dict.fromkeys(_marks(kind, methods))]).replace(":", ";")


def _marks(kind: type, methods: list[Any]) -> Iterator[str]:
    """Local classes of one name differ in where their methods were written, or in what those enclose."""
    for method in methods:
        if getattr(method, "__module__", None) == kind.__module__:
            if (scope := method.__qualname__.rpartition(".")[0]) != kind.__name__:
                yield f"[{scope}]"
            enclosed = (cell.cell_contents for cell in getattr(method, "__closure__", None) or ())
            yield from (f"[{value!r}]" for value in enclosed if isinstance(value, int | float | str))


def _subclasses(kind: type) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
