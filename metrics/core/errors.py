"""An error of two types: the one that instep raises for such a mistake, and the one that ignite does."""

from collections.abc import Iterator
from contextlib import contextmanager


class ArgumentError(TypeError, ValueError):
    """An argument has the wrong type."""


@contextmanager
def also_value_error() -> Iterator[None]:
    """Around the checks of an argument for whose wrong type ignite raises ValueError."""
    try:
        yield
    except TypeError as error:
        raise ArgumentError(*error.args) from None
