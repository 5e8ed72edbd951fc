"""A folder on a disk or a mount, written so that a crash at any moment leaves the old files whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from .. import other_jobs
from .base import Folder, temporary_name


class LocalFolder(Folder):
    def __init__(self, path: Path, can_rename: bool) -> None:
        self.can_rename = can_rename
        self._given = path.expanduser()
        self._absolute = self._given.absolute()

    @property
    def place(self) -> Path:
        """As it was given, for as long as that leads to the same folder."""
        with suppress(FileNotFoundError):
            if self._given.absolute() == self._absolute:
                return self._given
        return self._absolute

    def locate(self, name: str) -> Path:
        return self.place / name

    def inside(self, name: str) -> "LocalFolder":
        return LocalFolder(self.locate(name), self.can_rename)

    def entries(self) -> dict[str, bool]:
        try:
            with os.scandir(self._absolute) as found:
                return {each.name: each.is_dir() for each in found if not _is_broken_link(each)}
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return self._absolute.is_dir()

    def is_folder(self, name: str) -> bool:
        return (self._absolute / name).is_dir()

    def is_link(self, name: str) -> bool:
        return (self._absolute / name).is_symlink()

    def modified(self, name: str) -> float:
        return (self._absolute / name).stat().st_mtime_ns

    def open(self, name: str) -> IO[bytes]:
        return open(self.locate(name), "rb")

    @contextmanager
    def writing(self, name: str, series: str = "") -> Iterator[IO[bytes]]:
        # The working folder may change while a background thread is here.
        path = self._absolute / name
        draft = path.with_name(temporary_name(series, secrets.token_hex(4))) if self.can_rename else path
        try:
            with self.claim(draft.name):
                with open(draft, "wb") as file:
                    other_jobs.mark_in_use(file)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                if self.can_rename:
                    os.replace(draft, path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise
        self._sync()

    def try_writing(self, series: str) -> None:
        path = self._absolute / temporary_name(series, secrets.token_hex(4))
        try:
            path.write_bytes(b"\0")
        finally:
            with suppress(OSError):
                path.unlink()

    def remove(self, name: str) -> None:
        (self._absolute / name).unlink(missing_ok=True)

    def remove_drafts(self, series: str) -> None:
        for path in self._absolute.glob(temporary_name(series, "*")):
            if not other_jobs.is_in_use(path):
                with suppress(OSError):
                    path.unlink()

    def make(self) -> None:
        self._absolute.mkdir(parents=True, exist_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self._absolute.rmdir()

    def rename(self, name: str, new_name: str) -> None:
        os.replace(self._absolute / name, self._absolute / new_name)
        self._sync()

    def claim(self, name: str) -> AbstractContextManager[bool]:
        return other_jobs.claiming(self._absolute, name)

    def _sync(self) -> None:
        """Makes new names durable, on the systems that can."""
        with suppress(OSError):
            descriptor = os.open(self._absolute, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.path.exists(entry)
