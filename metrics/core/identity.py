"""What tells one metric from another, in an exchange and in a saved state."""

import copy
import itertools
import re
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ...distributed.discovery import GroupLike, channel_of, is_local, lasting
from ...distributed.errors import MismatchError
from ...distributed.exchange.channel import Channel, differing_tags
from .arguments import as_text, given_arguments, is_collection, parameters_of_our_base
from .overrides import is_ours

_CURE = (
    "\nIf these are meant to be one metric, and its line or number differs, call .named(...) on it. "
    "Compute several in one order on all ranks, such as sorted by their keys. "
    "If an argument may differ between ranks, list it in its class's ignored_arguments."
)
_CURE_FOR_SOME_RANKS = (
    "\nCompute the metric on every rank, at the same point. If one rank is meant to compute it alone, "
    "build it with group=local()."
)
# Such as "compute of Accuracy()".
_METRICS_TAG = re.compile(r"(\w+|the result) of ")
# A line may build several metrics for one key.
_MOST_REMEMBERED = 32
_serials = itertools.count()


class Identity:
    """A metric's class and arguments, and its name, or else the line that built it.

    Attributes:
        arguments: The numbers and strings given to its constructor, as text. Ranks must agree on them.
        collections: The arrays, sets and dicts. Those may be a rank's own, so only saved states compare them.
        attached_as: Its key in an engine's metrics, while that engine asks for its result.
        part_of: Its place in a composite, while that asks for its result or its state.
        is_matched_by_line: Neither it nor a composite that holds it has been named or attached.
        serial: Rises with each constructor that starts.
        is_stand_in: It is a wrapper's copy of a metric.
    """

    is_stand_in = False

    def __init__(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.kind: str = cls.__name__
        self.arguments: dict[str, str] = {}
        self.collections: dict[str, str] = {}
        self.name: str | None = None
        self.attached_as: str | None = None
        self.part_of: str | None = None
        self.is_matched_by_line = True
        self.serial = next(_serials)
        self._origin = self._line = _calling_line()
        for name, value in given_arguments(cls, args, kwargs).items():
            self.note_argument(name, value)
        self._of_our_base = parameters_of_our_base(cls) if self.collections else []

    def note_argument(self, name: str, value: Any) -> None:
        if (text := as_text(value)) is not None:
            is_own = is_collection(value) and name not in self.arguments
            (self.collections if is_own else self.arguments)[name] = text

    @property
    def configuration(self) -> dict[str, str]:
        return self.collections | self.arguments

    def __str__(self) -> str:
        named = "" if self.name is None else f" named {self.name!r}"
        return f"{self.kind}({', '.join(map('='.join, self.arguments.items()))}){named}"

    def tag(self, doing: str) -> str:
        """What an exchange in this metric's name is called. It is the same on every rank and machine."""
        if self.part_of is not None:
            return f"{doing}, for {self.part_of}"
        if self.attached_as is not None:
            return f"{doing}, attached as {self.attached_as!r}"
        return doing if self.name is not None else f"{doing}, built in {self._origin}"

    def note_origin(self, metric: Any, place: str | None = None) -> None:
        """Gives it the place where it is being built, and a number among the metrics built there.

        For a subclass with a constructor that place is in the constructor, and ``_line`` is its caller.
        """
        self._origin = place = place or _calling_line()
        # A metric on one rank alone must not shift the numbers of those that all ranks build.
        if not is_local(metric._group):
            line = _line_at(place, metric._group)
            line.count += 1
            self._origin = f"{place}, number {line.count}"
            # A composite has no samples of its own to mix up.
            if not metric._has_parts:
                _warn_of_mix_up(self._line, metric)

    def for_copy(self, metric: Any) -> "Identity":
        """A copy is a metric of its own, and must not be taken for its original."""
        twin = copy.copy(self)
        twin.arguments, twin.collections = dict(self.arguments), dict(self.collections)
        twin.name, twin.attached_as, twin.part_of, twin.is_matched_by_line = None, None, None, True
        twin._line = f"a copy from {self._origin if self.name is None else repr(self.name)}"
        twin.note_origin(metric, twin._line)
        return twin

    def for_stand_in(self) -> "Identity":
        """As a part of something, it makes no exchange of its own."""
        twin = copy.copy(self)
        twin.arguments, twin.part_of, twin.is_stand_in = dict(self.arguments), "a wrapper", True
        return twin

    def check_like(self, kind: str, configuration: Mapping[str, str], whose: str, verb: str) -> None:
        """Raises unless that class and configuration are this metric's."""
        if kind != self.kind:
            raise ValueError(f"{self.kind} cannot {verb} the state of {kind}")
        # An argument that only one side knows was added or removed between releases.
        own = self.configuration
        for name, text in configuration.items():
            if own.get(name, text) != text:
                problem = (
                    f"The {whose} {kind} had {name}={text:.200}, but this one has {own[name]:.200}. "
                    "If that makes no difference to its state, list it in the class's ignored_arguments."
                )
                # A user's own dict or array may well hold a run's name, or random numbers.
                if verb != "load" or name in self.arguments or name in self._of_our_base:
                    raise ValueError(problem)
                warnings.warn(problem, stacklevel=1)


def name_the_cure(error: MismatchError) -> None:
    """For the error of an exchange under a metric's tag."""
    if tags := differing_tags(error):
        cure = _CURE if all(map(_METRICS_TAG.match, tags)) else _CURE_FOR_SOME_RANKS
        error.args = (f"{error}{cure}",)


def gather_under_tag(channel: Channel, tag: str, value: Any) -> list[Any]:
    try:
        return channel.gather(tag, value)
    except MismatchError as error:
        name_the_cure(error)
        raise


@dataclass
class _Line:
    """What one line has built so far, for one group."""

    count: int = 0
    latest: "deque[weakref.ref[Any]]" = field(default_factory=lambda: deque(maxlen=_MOST_REMEMBERED))
    has_warned: bool = False


# Each rank counts for itself, also where ranks are threads.
_lines: ContextVar["weakref.WeakKeyDictionary[Any, dict[str, _Line]]"] = ContextVar("lines")


def _line_at(place: str, group: GroupLike) -> _Line:
    if (by_group := _lines.get(None)) is None:
        _lines.set(by_group := weakref.WeakKeyDictionary())
    group = lasting(group)
    # None, the default group, takes no weak reference. Nor does a bad group, which compute reports.
    lines = by_group.setdefault(group if type(group).__weakrefoffset__ else type(group), {})
    return lines.setdefault(place, _Line())


def _warn_of_mix_up(place: str, metric: Any) -> None:
    line = _line_at(place, metric._group)
    earlier = [each for reference in line.latest if type(each := reference()) is type(metric)]
    line.latest.append(weakref.ref(metric))
    if not line.has_warned and any(map(_could_be_mixed_up, earlier)):
        line.has_warned = True
        warnings.warn(
            f"A metric is built in {place}, while an earlier one from there has samples and no result yet. "
            "Ranks match such metrics by the order in which they were built, so if they meet their keys in "
            "different orders, the results are silently mixed up. Call .named(key) on each.",
            stacklevel=1,
        )


def _could_be_mixed_up(metric: Any) -> bool:
    is_waiting = metric._metric_identity.is_matched_by_line and metric._awaits_compute()
    return is_waiting and channel_of(metric._group).size > 1


def _calling_line() -> str:
    """The module and line, outside this package, that is building a metric."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_ours(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}, line {frame.f_lineno}"
