"""A folder of zip files, written so that a crash at any moment leaves the old ones whole."""

import io
import os
import re
import secrets
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from ignite.handlers.checkpoint import BaseSaveHandler

from ....common.arguments import check_int
from ....distributed.discovery import running_backend
from ....distributed.exchange.broadcast import broadcast
from ....distributed.exchange.channel import Channel
from ..naming import Naming
from . import other_jobs, zip_format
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
        # For each series that has been listed, the labels of the files that are known.
        self._known: dict[str, dict[str, Label]] = {}

    def save(self, contents: Contents, label: Label, metadata: Mapping[str, Any]) -> "Future[None]":
        metadata = {**metadata, _LABEL_AND_RECORD: (label, contents.record)}
        call_saver(self._saver, contents.payload, label.filename, metadata)
        if label.series in self._known:
            self._known[label.series][label.filename] = label
        return finished()

    def load(self, filename: str, channel: Channel, writer: int, tag: str) -> Contents:
        """The writer sends the file to the others, which may not be able to read the folder."""
        path, is_writer = self.locate(filename), channel.rank == writer
        file = _open_if_there(path) if is_writer else io.BytesIO()
        if not broadcast(channel, tag, file is not None, writer) or file is None:
            raise FileNotFoundError(f"{path} was removed before it could be loaded")
        with file:
            while channel.size > 1 and (chunk := broadcast(channel, tag, file.read(_CHUNK_BYTES), writer)):
                if not is_writer:
                    file.write(chunk)
            return zip_format.read(file, path)

    def list(self, naming: Naming) -> Listing:
        self._saver._prepare(naming.series)
        listing = self._read_labels(naming)
        self._known[naming.series] = dict(listing.labels)
        if "{global_step}" not in naming.series:
            listing.unlabelled.sort(key=lambda name: self.locate(name).stat().st_mtime_ns)
        return listing

    def check_writable(self, naming: Naming) -> None:
        self._saver._check_writable(naming.series)

    def claim(self, naming: Naming) -> AbstractContextManager[bool]:
        return other_jobs.claiming(self._saver.dirname, naming.series)

    def new_from_other_jobs(self, naming: Naming, job: str) -> Sequence[str]:
        is_first_look = naming.series not in self._known
        known = self._known.setdefault(naming.series, {})
        # There may be thousands. A twin of this job would overwrite the newest.
        older = sorted(known, key=lambda name: known[name].serial)[:-1]
        labels = self._read_labels(naming, skip=set(older)).labels
        new = {name: label for name, label in labels.items() if known.get(name) != label}
        known.update(new)
        return [
            name
            for name, label in new.items()
            if not is_first_look
            and (label.series, label.filename) == (naming.series, name)
            and label.job != job
        ]

    def _read_labels(self, naming: Naming, skip: Container[str] = ()) -> Listing:
        folder, listing = self._saver.dirname, Listing()
        names = (name for name in os.listdir(folder) if name not in skip and naming.matches(name))
        for path in (folder / name for name in sorted(names, key=_in_number_order)):
            if path.is_dir() or (path.is_symlink() and not path.exists()):
                continue
            try:
                if (label := zip_format.read_label(path)) is None:
                    listing.unlabelled.append(path.name)
                else:
                    listing.labels[path.name] = label
            except DamagedFileError as error:
                listing.damage[path.name] = str(error)
        return listing

    def verify(self, filename: str) -> None:
        zip_format.verify(self.locate(filename))

    def remove(self, filename: str) -> None:
        self._saver.remove(filename)
        for known in self._known.values():
            known.pop(filename, None)

    def locate(self, filename: str) -> Path:
        return self._saver._path(filename)


class DiskSaver(BaseSaveHandler):
    """Writes checkpoints into a folder. It never communicates: `Checkpoint` does that.

    Args:
        dirname: A relative folder stays the one that it is now, whatever the working folder becomes.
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
        self.dirname = dirname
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

    @property
    def dirname(self) -> Path:
        """As it was given, for as long as that leads to the same folder."""
        with suppress(FileNotFoundError):
            if self._given.absolute() == self._absolute:
                return self._given
        return self._absolute

    @dirname.setter
    def dirname(self, dirname: str | os.PathLike[str]) -> None:
        self._given = Path(dirname).expanduser()
        self._absolute = self._given.absolute()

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
            if not other_jobs.is_in_use(path):
                with suppress(OSError):
                    path.unlink()

    def _check_writable(self, series: str) -> None:
        """By trying. Permissions say nothing of a read-only mount, a full disk or a quota."""
        path = self.dirname / _temporary_name(series, secrets.token_hex(4))
        try:
            self._make_folder()
            path.write_bytes(b"\0")
        except OSError as error:
            raise OSError(
                error.errno,
                f"Checkpoint cannot write to {self.dirname}: {error.strerror}. "
                "Make that folder writable, or choose another.",
            ) from None
        finally:
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def _writing(self, path: Path, series: str) -> Iterator[IO[bytes]]:
        self._prepare(series)
        draft = path.with_name(_temporary_name(series, secrets.token_hex(4))) if self._atomic else path
        try:
            with other_jobs.claiming(self.dirname, draft.name):
                with open(draft, "w+b") as file:
                    other_jobs.mark_in_use(file)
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


def _open_if_there(path: Path) -> IO[bytes] | None:
    try:
        return open(path, "rb")
    except FileNotFoundError:
        return None


def _in_number_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _temporary_name(series: str, token: str) -> str:
    return f".instep-{other_jobs.key_of(series)}-{token}.tmp"


def _sync_folder(folder: Path) -> None:
    """Makes the new name durable, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
