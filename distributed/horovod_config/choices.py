"""Checks what a config and the overrides say against the table."""

import difflib
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .reading import Entry, Section
from .table import BY_FLAG, BY_KEY, CONTROLLER, CONTROLLER_FLAGS, SECTIONS
from .values import Convert, Expected, boolean, file_name, negated

_shorten = reprlib.Repr()
_shorten.maxstring = 100


class Choice(NamedTuple):
    """The text of a variable, and where it was asked for."""

    text: str
    source: str


Choices = dict[str, Choice]


def of_config(config: Section) -> Choices:
    choices: Choices = {}
    entries = list(_settings_in(config))
    for entry in entries:
        if entry.value is not None:
            setting, source = BY_KEY[entry.key], f"{entry.place}: {entry.key}"
            text = _convert(setting.convert, _intended(entry, setting.convert), source)
            _add(choices, setting.variable, Choice(text, source))
    # As in Horovod, any key of this section turns the check on, whatever the environment says.
    for entry in entries:
        if entry.key.startswith("stall_check."):
            choices.setdefault("HOROVOD_STALL_CHECK_DISABLE", Choice("0", f"{entry.place}: stall_check"))
    return choices


def of_overrides(overrides: Mapping[str, object]) -> Choices:
    choices: Choices = {}
    for flag, value in overrides.items():
        if flag not in BY_FLAG and flag not in CONTROLLER_FLAGS:
            nearest = difflib.get_close_matches(flag.lower(), [*BY_FLAG, *CONTROLLER_FLAGS], 1, cutoff=0)
            raise TypeError(f"Unknown override {flag!r}. The nearest one is {nearest[0]!r}.")
        if value is None:
            continue
        source = f"The override {flag}"
        if flag in CONTROLLER_FLAGS:
            if _convert(boolean, value, source) == "1":
                _add(choices, CONTROLLER, Choice(flag, source))
        else:
            setting = BY_FLAG[flag]
            value = _convert(negated, value, source) if flag == setting.opposite_flag else value
            _add(choices, setting.variable, Choice(_convert(setting.convert, value, source), source))
    return choices


def _settings_in(section: Section, prefix: str = "") -> Iterator[Entry]:
    """The entries of all sections, with their keys as the table spells them."""
    seen: dict[str, Entry] = {}
    for entry in section.entries:
        key = prefix + entry.key.strip().lower().replace("-", "_")
        if "." in entry.key or (key not in BY_KEY and key not in SECTIONS):
            raise ValueError(f"{entry.place}: unknown key {_show(prefix + entry.key)}. {_suggestion(key)}")
        if (first := seen.setdefault(key, entry)) is not entry:
            values = f", as {_show(first.value)} and as {_show(entry.value)}" if key in BY_KEY else ""
            raise ValueError(f"{entry.place}: {key} is given twice{values}. Keep one.")
        if key in BY_KEY:
            yield entry._replace(key=key)
        elif isinstance(entry.value, Section):
            yield from _settings_in(entry.value, f"{key}.")
        elif entry.value is not None:
            names = ", ".join(known.partition(".")[2] for known in BY_KEY if known.startswith(f"{key}."))
            raise ValueError(f"{entry.place}: {key} must be a section of {names}, got {_show(entry.value)}")


def _suggestion(key: str) -> str:
    def likeness(known: str) -> float:
        # The last parts alone find a key that is under the wrong section, or under none.
        pairs = [(key, known), (key.rpartition(".")[2], known.rpartition(".")[2])]
        whole, last = (difflib.SequenceMatcher(None, typed[:100], right).ratio() for typed, right in pairs)
        return whole + 2 * last

    section, _, name = max([*SECTIONS, *BY_KEY], key=likeness).rpartition(".")
    return f"The nearest one is {name!r}" + (f", in the section {section!r}." if section else ".")


def _intended(entry: Entry, convert: Convert) -> object:
    """YAML's reading of digits is not always the writer's."""
    if entry.unquoted is None:
        return entry.value
    if convert is file_name:
        return entry.unquoted
    if re.fullmatch("0+[1-7][0-7]+", entry.unquoted):
        raise ValueError(
            f"{entry.place}: {entry.key} is {entry.unquoted}, which YAML reads as octal, {entry.value}. "
            f"Write {entry.unquoted.lstrip('0')} or {entry.value}."
        )
    return entry.value


def _convert(convert: Convert, value: object, source: str) -> str:
    try:
        return convert(value)
    except Expected as expected:
        raise ValueError(f"{source} must be {expected}, got {_show(value)}") from None


def _add(choices: Choices, variable: str, choice: Choice) -> None:
    first = choices.setdefault(variable, choice)
    if first.text != choice.text:
        raise ValueError(f"These contradict each other. Keep one:\n  {first.source}\n  {choice.source}")


def _show(value: object) -> str:
    return _shorten.repr(value)
