"""What a folder must offer, wherever it is."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from .....common.urls import redacted
from ..other_jobs import key_of


class Folder(ABC):
    """Any thread may use one. Every failure is an OSError, and no message holds credentials.

    Attributes:
        can_rename: It has `rename`.
    """

    can_rename: bool

    @property
    @abstractmethod
    def place(self) -> Path | str:
        """Its path or URL. For a message, use ``str`` of the folder, which hides credentials."""

    @abstractmethod
    def locate(self, name: str) -> Path | str:
        """What ``load_objects`` takes."""

    @abstractmethod
    def inside(self, name: str) -> "Folder":
        """A subfolder, with the same settings. It need not exist."""

    @abstractmethod
    def entries(self) -> dict[str, bool]:
        """Whether each name in it is that of a folder, as of now. Empty if this folder is missing."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def modified(self, name: str) -> float:
        """When the file was written. Good only for comparing files of one folder."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """Seekable. Use it in a ``with``, whose end raises any failure of the store that was caught."""

    @abstractmethod
    def writing(self, name: str, series: str = "") -> AbstractContextManager[IO[bytes]]:
        """A stream that can only be written to. At the end the file is durable, and has replaced any old one.

        It appears whole or not at all. Any temporary file is named after ``series``, for `remove_drafts`.
        """

    @abstractmethod
    def try_writing(self, series: str) -> None:
        """Writes a byte to a temporary file, and removes that."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Of a file, which may be missing."""

    @abstractmethod
    def remove_drafts(self, series: str) -> None:
        """Removes what a killed writer of this series left, and no other temporary file."""

    @abstractmethod
    def make(self) -> None:
        """With its parents."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Of a file or a subfolder, durably. Only if `can_rename`."""

    def is_link(self, name: str) -> bool:
        return False

    def claim(self, name: str) -> AbstractContextManager[bool]:
        """Marks a series or a file as in use, and gives whether another job is known to be using it."""
        return nullcontext(False)

    def __str__(self) -> str:
        return redacted(self.place)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


def temporary_name(series: str, token: str) -> str:
    return f".instep-{key_of(series)}-{token}.tmp"
