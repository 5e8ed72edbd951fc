"""What tells one metric from another, in an exchange and in a saved state."""

import copy
import inspect
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import torch

from ...distributed.discovery import GroupLike, channel_of, is_local
from ...distributed.errors import MismatchError

_NEVER_IDENTIFY = {"self", "device", "group", "skip_unrolling", "metrics_result_mode", "check_compute_fn"}
# A larger array is data, and not a setting.
_MOST_ELEMENTS = 4096
_PACKAGE = __name__.removesuffix("core.identity")
_CURE = (
    "\nIf these are meant to be one metric, and its line or number differs, call .named(...) on it. "
    "If an argument may differ between ranks, list it in its class's ignored_arguments."
)


class Identity:
    """A metric's class and arguments, and its name, or else the line that built it.

    Attributes:
        arguments: The numbers and strings given to its constructor, as text. Ranks must agree on them.
        collections: The arrays, sets and dicts. Those may be a rank's own, so only saved states compare them.
    """

    def __init__(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.kind: str = cls.__name__
        self.arguments: dict[str, str] = {}
        self.collections: dict[str, str] = {}
        self.name: str | None = None
        self.attached_as: str | None = None
        self.was_attached = False
        self._origin = ""
        for name, value in _given(cls, args, kwargs):
            if (text := _text(value)) is not None:
                (self.collections if _is_collection(value) else self.arguments)[name] = text

    @property
    def configuration(self) -> dict[str, str]:
        return self.collections | self.arguments

    def __str__(self) -> str:
        named = "" if self.name is None else f" named {self.name!r}"
        return f"{self.kind}({', '.join(map('='.join, self.arguments.items()))}){named}"

    def tag(self, doing: str) -> str:
        """What an exchange in this metric's name is called. It is the same on every rank and machine."""
        if self.attached_as is not None:
            return f"{doing}, attached as {self.attached_as!r}"
        return doing if self.name is not None else f"{doing}, built in {self._origin}"

    def note_origin(self, metric: Any, place: str | None = None) -> None:
        """Gives it the place where it is being built, and a number among the metrics built there."""
        place = place or _calling_line()
        # A metric on one rank alone must not shift the numbers of those that all ranks build.
        self._origin = place if is_local(metric._group) else _number(place, metric)

    def for_copy(self, metric: Any) -> "Identity":
        """A copy is a metric of its own, and must not be taken for its original."""
        twin = copy.copy(self)
        twin.name, twin.attached_as, twin.was_attached = None, None, False
        twin.note_origin(metric, f"a copy from {self._origin if self.name is None else repr(self.name)}")
        return twin

    def check_like(self, kind: str, configuration: Mapping[str, str], whose: str, verb: str) -> None:
        """Raises unless that class and configuration are this metric's."""
        if kind != self.kind:
            raise ValueError(f"{self.kind} cannot {verb} the state of {kind}")
        # An argument that only one side knows was added or removed between releases.
        own = self.configuration
        for name, text in configuration.items():
            if own.get(name, text) != text:
                raise ValueError(
                    f"The {whose} {kind} had {name}={text}, but this one has {own[name]}. "
                    "If that makes no difference to its state, list it in the class's ignored_arguments."
                )


@contextmanager
def naming_the_cure() -> Iterator[None]:
    """For an exchange under a metric's tag."""
    try:
        yield
    except MismatchError as error:
        if "different operations" in str(error):
            error.args = (f"{error}{_CURE}",)
        raise


@dataclass
class _Line:
    """What one line has built so far, for one group."""

    count: int = 0
    last: "weakref.ref[Any] | None" = None
    has_warned: bool = False


# Each rank counts for itself, also where ranks are threads.
_lines: ContextVar["weakref.WeakKeyDictionary[Any, dict[str, _Line]]"] = ContextVar("lines")


def _number(place: str, metric: Any) -> str:
    line = _lines_of(metric._group).setdefault(place, _Line())
    last = line.last and line.last()
    line.count, line.last = line.count + 1, weakref.ref(metric)
    # Arithmetic builds several metrics on one line, but they have no samples of their own to mix up.
    if last is not None and not (line.has_warned or metric._has_parts) and _could_be_mixed_up(last):
        line.has_warned = True
        warnings.warn(
            f"A metric is built in {place}, while the last one built there has samples and no result yet. "
            "Ranks match such metrics by the order in which they were built, so if they meet their keys in "
            "different orders, the results are silently mixed up. Call .named(key) on each.",
            stacklevel=1,
        )
    return f"{place}, number {line.count}"


def _lines_of(group: GroupLike) -> dict[str, _Line]:
    if (by_group := _lines.get(None)) is None:
        _lines.set(by_group := weakref.WeakKeyDictionary())
    # None, the default group, takes no weak reference. Nor does a bad group, which compute reports.
    return by_group.setdefault(group if type(group).__weakrefoffset__ else type(group), {})


def _could_be_mixed_up(metric: Any) -> bool:
    is_known_by_line = metric._identity.name is None and not metric._identity.was_attached
    return is_known_by_line and metric._awaits_compute() and channel_of(metric._group).size > 1


def _calling_line() -> str:
    """The module and line, outside this package, that is building a metric."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}, line {frame.f_lineno}"


def _given(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """The constructor's arguments that may identify a metric, by name."""
    try:
        bound = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
    except TypeError:
        return []
    bound.apply_defaults()
    ignored = _ignored_by(cls)
    named = {name: value for name, value in bound.arguments.items() if name not in ignored}
    named |= named.pop("kwargs", {})
    named |= {f"args[{index}]": value for index, value in enumerate(named.pop("args", ()))}
    return [(name, value) for name, value in named.items() if name not in ignored]


def _ignored_by(cls: type) -> set[str]:
    lists = [vars(base).get("ignored_arguments", ()) for base in cls.__mro__]
    return _NEVER_IDENTIFY.union(*([names] if isinstance(names, str) else names for names in lists))


def _is_collection(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_collection, value))
    return isinstance(value, Mapping | Set | range) or bool(getattr(value, "ndim", 0))


def _text(value: Any) -> str | None:
    """None for functions and objects, which have no text that all ranks and runs share."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and not isinstance(value, str):
        return _text(value.tolist()) if _is_setting(value) else None
    if value is None or isinstance(value, bool | int | str | Enum | torch.dtype):
        return repr(value)
    if isinstance(value, Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, list | tuple | range | Set | Mapping):
        texts = [_text(item) for item in (value.items() if isinstance(value, Mapping) else value)]
        known = [text for text in texts if text is not None]
        if len(known) == len(texts):
            return f"[{', '.join(sorted(known) if isinstance(value, Set | Mapping) else known)}]"
    return None


def _is_setting(array: Any) -> bool:
    if not isinstance(array, torch.Tensor):
        return array.size <= _MOST_ELEMENTS
    is_fixed = not (array.requires_grad or array.is_meta or isinstance(array, torch.nn.Parameter))
    return is_fixed and array.layout == torch.strided and array.numel() <= _MOST_ELEMENTS
