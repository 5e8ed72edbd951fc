"""A folder of zip files, written so that a crash at any moment leaves the old ones whole."""

import hashlib
import io
import os
import re
import secrets
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from ignite.handlers.checkpoint import BaseSaveHandler

from ....common.arguments import check_int
from ....distributed.discovery import running_backend
from ....distributed.group import Group
from ..naming import Naming
from . import zip_format
from .base import Contents, DamagedFileError, Label, Listing, Store, finished
from .callback import call_saver

# A user's subclass of DiskSaver stands between the store and the file, and passes the metadata on.
_LABEL_AND_RECORD = "instep"
_CHUNK_BYTES = 1 << 26


class DiskStore(Store):
    can_resume = True

    def __init__(self, saver: "DiskSaver") -> None:
        self.save_handler = self._saver = saver
        self.writer = saver.save_on_rank

    def save(self, contents: Contents, label: Label, metadata: Mapping[str, Any]) -> "Future[None]":
        metadata = {**metadata, _LABEL_AND_RECORD: (label, contents.record)}
        call_saver(self._saver, contents.payload, label.filename, metadata)
        return finished()

    def load(self, filename: str, group: Group, writer: int) -> Contents:
        """The writer sends the file to the others, which may not be able to read the folder."""
        path, is_writer = self.locate(filename), group.rank == writer
        with open(path, "rb") if is_writer else io.BytesIO() as file:
            while group.size > 1 and (chunk := group.broadcast(file.read(_CHUNK_BYTES), writer)):
                if not is_writer:
                    file.write(chunk)
            return zip_format.read(file, path)

    def list(self, naming: Naming) -> Listing:
        self._saver._prepare(naming.series)
        folder, listing = self._saver.dirname, Listing()
        for path in sorted(folder.iterdir(), key=lambda path: _in_number_order(path.name)):
            if not (naming.matches(path.name) and path.is_file()):
                continue
            try:
                if (label := zip_format.read_label(path)) is None:
                    listing.unlabelled.append(path.name)
                else:
                    listing.labels[path.name] = label
            except DamagedFileError as error:
                listing.damage[path.name] = str(error)
        if "{global_step}" not in naming.series:
            listing.unlabelled.sort(key=lambda name: (folder / name).stat().st_mtime_ns)
        return listing

    def verify(self, filename: str) -> None:
        zip_format.verify(self.locate(filename))

    def remove(self, filename: str) -> None:
        self._saver.remove(filename)

    def locate(self, filename: str) -> Path:
        return self._saver._path(filename)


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
                f"{self.dirname} already has checkpoints, such as {found[0]}. "
                "Pass require_empty=False to use it all the same."
            )

    def __call__(
        self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None
    ) -> None:
        label, record = (metadata or {}).get(_LABEL_AND_RECORD, (None, None))
        # With a label, Checkpoint has already chosen the writer, from a group of its own.
        if label is None and not self._is_writer():
            return
        path = self._path(filename)
        with self._writing(path, label.series if label else filename) as file:
            zip_format.write(file, checkpoint, label, record, self.kwargs)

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

    def _make_folder(self) -> None:
        if self._create_dir:
            self.dirname.mkdir(parents=True, exist_ok=True)
        elif not self.dirname.is_dir():
            raise ValueError(f"The folder {self.dirname} does not exist. Make it, or pass create_dir=True.")

    def _prepare(self, series: str) -> None:
        """Removes what a killed writer of this series left, and no other temporary file."""
        self._make_folder()
        for path in self.dirname.glob(_temporary_name(series, "*")):
            path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, path: Path, series: str) -> Iterator[IO[bytes]]:
        self._prepare(series)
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


def _in_number_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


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
