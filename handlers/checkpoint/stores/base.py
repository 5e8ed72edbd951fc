"""What a place for checkpoints must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....distributed.exchange.channel import Channel
from ..naming import Naming


class DamagedFileError(ValueError):
    """The file is not as it was written."""


@dataclass(frozen=True)
class Label:
    """Lets a later run tell its own files from others, and rank them.

    Attributes:
        filename: The name it was given. A copy under another name is the user's.
        serial: Counts the saves of a series, across runs. Unlike a time, it survives a copy.
        mode: How the score ranks, or None where the newest files are kept.
        is_permanent: It was saved with ``n_saved=None``, and is never removed.
        job: The random name of the run that wrote it. None in version 1.
    """

    series: str
    filename: str
    serial: int
    step: float | None
    score: float | None
    mode: str | None
    is_permanent: bool
    job: str | None = None


@dataclass(frozen=True)
class Contents:
    """The states of the user's objects, and the record of the run if a trainer is among them."""

    payload: Any
    record: Mapping[str, Any] | None


@dataclass
class Listing:
    """The checkpoints that are named like one series.

    Attributes:
        labels: Those that instep wrote, by their present names.
        unlabelled: The names of those that ignite wrote, oldest first.
        damage: What is wrong with each damaged one.
    """

    labels: dict[str, Label] = field(default_factory=dict)
    unlabelled: list[str] = field(default_factory=list)
    damage: dict[str, str] = field(default_factory=dict)


class Store(ABC):
    """A place for checkpoints. All ranks call the methods that take a channel, and the writer the rest.

    Attributes:
        save_handler: What the user sees as ``Checkpoint.save_handler``.
        writer: The rank that must write, if the place itself says so.
        can_resume: It keeps labels and records, and gives them back.
        is_plain_folder: None of the user's code stands between it and its files.
    """

    save_handler: Callable[..., Any]
    writer: int | None = None
    can_resume = is_plain_folder = False

    @abstractmethod
    def save(self, contents: Contents, label: Label, metadata: Mapping[str, Any]) -> None:
        """On return it is safe. ``metadata`` is ignite's. Any thread may call this, and `remove`."""

    @abstractmethod
    def load(self, filename: str, channel: Channel, writer: int, tag: str) -> Contents:
        """Raises FileNotFoundError on all ranks if it is gone."""

    @abstractmethod
    def list(self, naming: Naming) -> Listing: ...

    @abstractmethod
    def verify(self, filename: str, channel: Channel, writer: int, tag: str) -> None:
        """Raises `DamagedFileError` on all ranks unless it is as it was written."""

    @abstractmethod
    def remove(self, filename: str, series: str) -> None: ...

    @abstractmethod
    def locate(self, filename: str) -> Path | str:
        """Where a user finds it. Raises for a name that this place cannot hold."""

    def check_writable(self, naming: Naming) -> None:  # noqa: B027
        """Raises OSError if a save is sure to fail."""

    def claim(self, naming: Naming) -> AbstractContextManager[bool]:
        """Marks the series as in use, and gives whether another job is known to be using it. Never waits."""
        return nullcontext(False)

    def new_from_other_jobs(self, naming: Naming, job: str) -> Sequence[str]:
        """The checkpoints of the series that other jobs have written since this store last looked."""
        return []
