"""The file that the table goes to."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress

from ..checkpoint.stores.folders import split
from .formats import writer_for
from .rows import Rows
from .schema import Schema


class Destination:
    """Only the rank that writes calls its methods."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a string or a Path, got {path!r}")
        self._folder, self.name = split(path)
        self._write = writer_for(self.name)
        self._modified: float | None = None

    def prepare(self) -> None:
        """Raises now what would otherwise be found only after the evaluation."""
        try:
            self._folder.make()
            if self._folder.is_folder(self.name):
                raise IsADirectoryError(errno.EISDIR, "It is a folder")
            self._folder.remove_drafts(self.name)
            self._folder.try_writing(self.name)
        except OSError as error:
            raise self._failure(error) from error
        self._modified = self._last_modified()

    def write(self, schema: Schema, blocks: Iterable[Rows]) -> bool:
        """Gives whether some other writer is known to have been at the file since `prepare`."""
        try:
            with self._folder.claim(self.name) as is_claimed:
                is_contested = is_claimed or self._last_modified() != self._modified
                with self._folder.writing(self.name, self.name) as file:
                    self._write(file, schema, blocks)
        except OSError as error:
            raise self._failure(error) from error
        self._modified = self._last_modified()
        return is_contested

    def _last_modified(self) -> float | None:
        with suppress(OSError):
            return self._folder.modified(self.name)
        return None

    def _failure(self, error: OSError) -> OSError:
        text = f"Predictions cannot write {self.name} in {self._folder}: {error.strerror or error}"
        return OSError(error.errno, text)
