"""Puts files on disk so that a crash at any moment leaves the old ones whole."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ignite.handlers.checkpoint import BaseSaveHandler
from ignite.handlers.checkpoint import DiskSaver as IgniteDiskSaver

from ....common.arguments import check_int
from ....distributed.discovery import running_backend
from ..payload import loads_safely
from . import zip_format as file_format

EXTRAS = "instep"
"""The key under which `Checkpoint` puts a file's label and run in the metadata."""


class DiskSaver(BaseSaveHandler):
    """Writes checkpoints into a folder. It never communicates: `Checkpoint` does that.

    Args:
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
        self.dirname = Path(dirname).expanduser()
        self.save_on_rank = check_int("save_on_rank", save_on_rank, minimum=0)
        self.kwargs = kwargs
        self._atomic, self._create_dir = atomic, create_dir
        if not (kwargs.get("_use_new_zipfile_serialization", True) and loads_safely({}, **kwargs)):
            raise ValueError(f"Checkpoints must be zip files that load with weights_only=True, got {kwargs}")
        if self._is_writer():
            self._prepare()
        # Every rank that can see the files refuses, so on a shared disk all raise together.
        if require_empty and (found := self._visible_checkpoints()):
            raise ValueError(
                f"{self.dirname} already has checkpoints, such as {found[0]}. "
                "Pass require_empty=False to use it all the same."
            )

    def __call__(
        self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None
    ) -> None:
        label, run = (metadata or {}).get(EXTRAS, (None, None))
        # With a label, Checkpoint has already chosen the writer, from a group of its own.
        if label is None and not self._is_writer():
            return
        path = self._path(filename)
        self._prepare()
        with self._writing(path, label.series if label else filename) as file:
            file_format.write(file, checkpoint, label, run, self.kwargs)

    def remove(self, filename: str) -> None:
        self._path(filename).unlink(missing_ok=True)

    def _path(self, filename: str) -> Path:
        if filename in ("", "..") or Path(filename).name != filename:
            raise ValueError(f"Expected the name of a file directly in {self.dirname}, got {filename!r}")
        return self.dirname / filename

    def _is_writer(self) -> bool:
        backend = running_backend()
        return backend is None or backend.rank == self.save_on_rank

    def _visible_checkpoints(self) -> list[str]:
        with suppress(OSError):
            return sorted(name for name in os.listdir(self.dirname) if name.endswith(".pt"))
        return []

    def _prepare(self) -> None:
        if self._create_dir:
            self.dirname.mkdir(parents=True, exist_ok=True)
        elif not self.dirname.is_dir():
            raise ValueError(f"The folder {self.dirname} does not exist. Make it, or pass create_dir=True.")

    def _remove_leftovers(self, series: str) -> None:
        """Removes what a killed writer of this series left, and no other temporary file."""
        for path in self.dirname.glob(_temporary_name(series, "*")):
            path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, path: Path, series: str) -> Iterator[IO[bytes]]:
        self._remove_leftovers(series)
        draft = path.with_name(_temporary_name(series, secrets.token_hex(4))) if self._atomic else path
        try:
            with open(draft, "w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if self._atomic:
                os.replace(draft, path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise
        _sync_folder(self.dirname)


def as_saver(save_handler: Any, save_on_rank: int) -> Callable[..., Any]:
    """What `Checkpoint` writes through. A bare folder may hold earlier runs and other handlers' files."""
    if isinstance(save_handler, str | os.PathLike):
        return DiskSaver(save_handler, require_empty=False, save_on_rank=save_on_rank)
    if type(save_handler) is IgniteDiskSaver:
        old = save_handler
        return DiskSaver(old.dirname, old._atomic, True, False, old.save_on_rank, **old.kwargs)
    if not callable(save_handler):
        raise TypeError(f"save_handler must be a folder, a DiskSaver or a callable, got {save_handler!r}")
    return save_handler


def _temporary_name(series: str, token: str) -> str:
    return f".instep-{hashlib.sha256(series.encode()).hexdigest()[:16]}-{token}.tmp"


def _sync_folder(folder: Path) -> None:
    """Makes the new name durable, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
