"""Checks of arguments, so that every part of the library words its errors alike."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def identity(output: Any) -> Any:
    """The default ``output_transform``. Unlike a lambda, it can be pickled and told from others."""
    return output


def check_int(name: str, value: object, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_number(name: str, value: object, minimum: float, *, inclusive: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (number >= minimum if inclusive else number > minimum):
        raise ValueError(f"{name} must be {'at least' if inclusive else 'above'} {minimum}, got {value}")
    return number


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {value!r}")
