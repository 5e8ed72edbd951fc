"""Which samples of its data set this rank is working on, for all that needs the data set's order."""

import weakref
from contextvars import ContextVar
from typing import Protocol


class Positioned(Protocol):
    """A pass over a data set that can tell where it is."""

    positions: range | None
    """The indices of the samples in its latest batch. None once it has run out."""


# Each rank has its own, also where ranks are threads. A pass that is dropped half way just disappears.
_passes: ContextVar[tuple["weakref.ref[Positioned]", ...]] = ContextVar("passes", default=())


def note_reading(reader: Positioned) -> None:
    """A pass calls it with each batch that it hands out."""
    others = (each for each in _under_way() if each is not reader)
    _passes.set(tuple(map(weakref.ref, (reader, *others))))


def latest_positions() -> range | None:
    """Those of the batch that this rank was last given, by a pass that is still under way.

    It asks no Engine, so it serves a plain loop and the members of a group alike.
    """
    return next((reader.positions for reader in _under_way()), None)


def _under_way() -> list[Positioned]:
    readers = (reference() for reference in _passes.get())
    return [reader for reader in readers if reader is not None and reader.positions is not None]
