"""Errors that only metrics raise."""

from collections.abc import Iterator
from contextlib import contextmanager


class NoRowsError(TypeError):
    """A metric's terms cannot be told apart by sample."""


class TooLargeError(ValueError):
    """A limit is passed. Unlike a formula's errors, this does not mean that a slice has no result."""


class ArgumentError(TypeError, ValueError):
    """An argument has the wrong type. ignite raises ValueError for it."""


@contextmanager
def also_value_error() -> Iterator[None]:
    """Around the checks of an argument for whose wrong type ignite raises ValueError."""
    try:
        yield
    except TypeError as error:
        raise ArgumentError(*error.args) from None
