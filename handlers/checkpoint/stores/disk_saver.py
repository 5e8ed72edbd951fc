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
    """A ``save_handler`` for `Checkpoint` that writes files into a folder, on a disk or at a URL.

    Passing a folder to `Checkpoint` is the same as passing ``DiskSaver(folder, require_empty=False)``,
    except that a plain folder also refuses to save beside another run's later files. You need a `DiskSaver`
    only for its other arguments, or to subclass it. It never communicates with other ranks.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     DiskSaver(folder)({"epoch": 3}, "state.pt")
        ...     torch.load(f"{folder}/state.pt", weights_only=True)
        {'epoch': 3}

    Args:
        dirname: A folder or an fsspec URL. A relative path is resolved now.
        atomic: Write a temporary file and rename it. False writes in place, in one pass, for mounts of
            object stores that cannot rename, append or read back.
        create_dir: Make the folder if it is missing.
        require_empty: Refuse a folder that has ``.pt`` files. To resume, pass False.
        save_on_rank: The rank that writes. The others need no access to the folder.
        **kwargs: Passed to ``torch.save``. A ``pickle_protocol`` above 3 gives a warning, because
            ``weights_only=True`` cannot open such files, so neither can a resume or
            `Checkpoint.load_objects`.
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
        """The folder's URL or path. A relative path becomes absolute once the working directory changes."""
        return self._folder.place

    @dirname.setter
    def dirname(self, dirname: str | os.PathLike[str]) -> None:
        self._folder = folder_at(dirname, self._atomic)

    def __call__(
        self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Writes one file. A subclass must pass ``metadata`` on, since a resume needs what is in it."""
        label, record = (metadata or {}).get(LABEL_AND_RECORD, (None, None))
        # With a label, Checkpoint has already chosen the writer, from a group of its own.
        if label is None and not self._is_writer():
            return
        self._path(filename)
        self._prepare(series := label.series if label else filename)
        with self._folder.writing(filename, series) as file:
            zip_format.write(file, checkpoint, label, record, self.kwargs)

    def remove(self, filename: str) -> None:
        """Removes a file from the folder, if it is there."""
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
