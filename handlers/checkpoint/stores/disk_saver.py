"""`DiskSaver`: ignite's save handler, for a folder on a disk or behind a URL."""

import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ignite.handlers.checkpoint import BaseSaveHandler

from ....common.arguments import check_int
from ....common.urls import is_url
from ....distributed.discovery import running_backend
from . import zip_format
from .folders import folder_at

# A user's subclass of DiskSaver stands between the store and the file, and passes the metadata on.
LABEL_AND_RECORD = "instep"


class DiskSaver(BaseSaveHandler):
    """Writes checkpoints into a folder. It never communicates: `Checkpoint` does that.

    Args:
        dirname: A folder or an fsspec URL. A relative folder stays the one that it is now, whatever the
            working folder becomes.
        atomic: Write a temporary file and rename it. Turn it off only where files cannot be renamed.
        create_dir: Make the folder if it is missing.
        require_empty: Refuse a folder that has ``.pt`` files. To resume, pass False.
        save_on_rank: The rank that writes. The others need no access to the folder.
        kwargs: Passed to ``torch.save``.
    """

    def __init__(
        self,
        dirname: str | os.PathLike[str],
        atomic: bool = True,
        create_dir: bool = True,
        require_empty: bool = True,
        save_on_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        self.save_on_rank = check_int("save_on_rank", save_on_rank, minimum=0)
        self.kwargs = kwargs
        self._atomic, self._create_dir = atomic, create_dir
        self.dirname = dirname
        if not kwargs.get("_use_new_zipfile_serialization", True):
            raise ValueError(f"Checkpoints must be zip files, which carry their checksums, got {kwargs}")
        # A wrong option raises now, and not at the first save.
        torch.save({}, io.BytesIO(), **kwargs)
        if kwargs.get("pickle_protocol", 2) not in (2, 3):
            warnings.warn(
                f"Files that are saved with {kwargs} do not open with weights_only=True, so Checkpoint "
                "cannot resume or load from them. For that, leave the option out.",
                stacklevel=2,
            )
        if self._is_writer():
            self._make_folder()
        # Every rank that can see the files refuses, so on a shared disk all raise together.
        if require_empty and (found := self._visible_checkpoints()):
            raise ValueError(
                f"{self._folder} already has checkpoints, such as {found[0]}. "
                "Pass require_empty=False to use it all the same."
            )

    @property
    def dirname(self) -> Path | str:
        """A URL, or the path as it was given, for as long as that leads to the same folder."""
        return self._folder.place

    @dirname.setter
    def dirname(self, dirname: str | os.PathLike[str]) -> None:
        self._folder = folder_at(dirname, self._atomic)

    def __call__(
        self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None
    ) -> None:
        label, record = (metadata or {}).get(LABEL_AND_RECORD, (None, None))
        # With a label, Checkpoint has already chosen the writer, from a group of its own.
        if label is None and not self._is_writer():
            return
        self._path(filename)
        self._prepare(series := label.series if label else filename)
        with self._folder.writing(filename, series) as file:
            zip_format.write(file, checkpoint, label, record, self.kwargs)

    def remove(self, filename: str) -> None:
        self._path(filename)
        self._folder.remove(filename)

    def _path(self, filename: str) -> Path | str:
        """Raises for a name that leads out of the folder."""
        if filename in ("", "..") or Path(filename).name != filename:
            raise ValueError(f"Expected the name of a file directly in {self._folder}, got {filename!r}")
        return self._folder.locate(filename)

    def _is_writer(self) -> bool:
        backend = running_backend()
        return backend is None or backend.rank == self.save_on_rank

    def _visible_checkpoints(self) -> list[str]:
        try:
            return sorted(name for name in self._folder.entries() if name.endswith(".pt"))
        except OSError:
            # A store that does not answer is not empty. The other ranks need no access.
            if is_url(self.dirname) and self._is_writer():
                raise
            return []

    def _make_folder(self) -> None:
        if self._create_dir:
            self._folder.make()
        elif not self._folder.exists():
            raise ValueError(f"The folder {self._folder} does not exist. Make it, or pass create_dir=True.")

    def _prepare(self, series: str) -> None:
        self._make_folder()
        self._folder.remove_drafts(series)

    def _check_writable(self, series: str) -> None:
        """By trying. Permissions say nothing of a read-only mount, a full disk or a quota."""
        try:
            self._make_folder()
            self._folder.try_writing(series)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Checkpoint cannot write to {self._folder}: {error.strerror}. "
                "Make that folder writable, or choose another.",
            ) from None
