"""The types of settings. Each checks a value, which may be text, and returns its variable's text."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral, Real

Convert = Callable[[object], str]

# Horovod's core keeps its counts in C ints.
_LARGEST = 2**31 - 1
_ON, _OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class Expected(ValueError):
    """What the value should have been. The caller knows where it came from."""


def boolean(value: object) -> str:
    """The core reads booleans as integers, so that "true" would mean off."""
    word = str(value).strip().lower() if isinstance(value, str | Integral) else None
    if word not in _ON + _OFF:
        raise Expected("true or false")
    return "1" if word in _ON else "0"


def negated(value: object) -> str:
    return "0" if boolean(value) == "1" else "1"


def count(value: object) -> str:
    found = _number(value)
    if not (0 <= found <= _LARGEST and found == int(found)):
        raise Expected(f"a whole number from 0 to {_LARGEST}")
    return str(int(found))


def number(value: object, largest: int = _LARGEST) -> str:
    if not 0 <= (found := _number(value)) <= largest:
        raise Expected(f"a number from 0 to {largest}")
    return str(found)


def fraction(value: object) -> str:
    return number(value, largest=1)


def mebibytes(value: object) -> str:
    return str(round(float(number(value)) * 2**20))


def cores(value: object) -> str:
    """The core wants one for each rank of the machine."""
    items = value.split(",") if isinstance(value, str) else value
    with suppress(Expected):
        if text := ",".join(map(count, items if isinstance(items, list | tuple) else [items])):
            return text
    raise Expected("the number of a CPU core for each rank of the machine, such as 0 or [0, 4]")


def file_name(value: object) -> str:
    try:
        if isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value):
            return os.fsdecode(value)
    except UnicodeEncodeError as error:
        raise Expected(f"a file name that the locale's encoding, {error.encoding}, can hold") from None
    raise Expected("a file name")


def one_of(*words: str) -> Convert:
    def convert(value: object) -> str:
        for word in words:
            if isinstance(value, str) and value.strip().lower() == word.lower():
                return word
        raise Expected(f"one of {', '.join(words)}")

    return convert


def _number(value: object) -> int | float:
    """NaN, which is in no range, for what is not a number."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    elif isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return math.nan
