"""Writes and removes a sharded checkpoint, so that a crash at any moment leaves a whole one or none.

While a folder is being changed, a note beside it says so. Whoever finds a note that no job claims can
finish or undo the change from the folder alone: the files that its index names stay, and the rest go.
"""

import json
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from typing import Any

from .....common.nested import leaves
from .....common.urls import redacted
from .....distributed.errors import name_ranks
from .....distributed.exchange.channel import Channel
from .....distributed.settings import deadline_seconds
from ..base import Contents, DamagedFileError, Label
from ..folders import Folder, temporary_name
from ..other_jobs import key_of
from . import index
from .parts import Shard, write_part

_LONGEST_PAUSE_SECONDS = 1.0
_NAN = "NaN"


class NanInPartError(ValueError):
    """There is nothing to commit, and nothing has failed."""


class Draft:
    """One save. Every rank builds it. After that nothing communicates, so any thread may do the work."""

    def __init__(
        self, folder: Folder, series: str, filename: str, channel: Channel, writer: int, tag: str
    ) -> None:
        self._parent, self._series, self._filename = folder, series, filename
        self._rank, self._size = channel.rank, channel.size
        self._claim, self._is_hurried, self._gives_up_at = ExitStack(), threading.Event(), float("inf")
        with channel.guard(tag):
            begun = self._begin() if channel.rank == writer else None
        self._token, self._name, writers_place = channel.gather(tag, begun)[writer]
        self._folder = folder.inside(self._name)
        with channel.guard(tag):
            is_seen = _target_of(folder, self._note) == self._name
        if unseen := [rank for rank, sees in enumerate(channel.gather(tag, is_seen)) if not sees]:
            if channel.rank == writer:
                self.discard()
            channel.gather(tag)
            raise not_shared_error(unseen, writers_place)

    def write_part(self, contents: Contents) -> None:
        """Every rank calls it. Its report comes last, and tells the writer that the part is safe."""
        shards = (leaf for _, leaf in leaves((contents.payload, contents.record)) if isinstance(leaf, Shard))
        try:
            with self._folder.writing(index.part_name(self._token, self._rank), self._series) as file:
                report = write_part(file, shards)
            self._write_report(report)
        except Exception:
            self.report_failure(has_nan=False)
            raise

    def report_failure(self, has_nan: bool) -> None:
        """In place of this rank's part, so that the writer does not wait for it."""
        with suppress(OSError):
            self._write_report({"failure": _NAN if has_nan else "an error"})

    def commit(self, contents: Contents, label: Label, first: Callable[[], None]) -> None:
        """On the writer. It waits for every rank's part, and calls ``first``, which may still refuse."""
        with self._claim:
            reports = self._wait_for_reports()
            try:
                _check_all_written(reports)
                first()
                index.write(self._folder, self._token, reports, contents, label)
                _keep_only(self._folder, self._token)
                if self._name != self._filename:
                    self._parent.rename(self._name, self._filename)
            except Exception:
                self.discard()
                raise
            with suppress(OSError):
                self._parent.remove(self._note)

    def give_up_in(self, seconds: float) -> None:
        """Limits how much longer `commit` waits."""
        self._gives_up_at = min(self._gives_up_at, time.monotonic() + seconds)
        self._is_hurried.set()

    def discard(self) -> None:
        """On the writer, once no rank is writing. What it cannot remove is left to the next save."""
        with self._claim, suppress(OSError):
            _clear(self._parent, self._note, self._series)

    def release(self) -> None:
        """Whatever is left of it may now be cleared."""
        self._claim.close()

    @property
    def _note(self) -> str:
        return _note_name(self._series, self._token)

    def _report(self, rank: int) -> str:
        return f"{self._token}-{rank}.json"

    def _write_report(self, report: dict[str, Any]) -> None:
        with self._folder.writing(self._report(self._rank), self._series) as file:
            file.write(json.dumps(report).encode())

    def _begin(self) -> tuple[str, str, str]:
        parent, self._token = self._parent, secrets.token_hex(index.TOKEN_BYTES)
        place = redacted(parent.locate(self._filename))
        if (is_folder := parent.entries().get(self._filename)) is False:
            raise FileExistsError(
                f"{place} is an ordinary checkpoint, and a sharded one cannot replace it in one step. Put "
                "{global_step} in filename_pattern, use another filename_prefix, or pass sharded=False."
            )
        if parent.is_link(self._filename):
            raise FileExistsError(
                f"{place} is a link, and a new checkpoint of that name would replace the one that it leads "
                "to. Copy that folder here instead, or put {global_step} in filename_pattern."
            )
        # One folder cannot replace another in one step, but a file can.
        name = (
            temporary_name(self._series, self._token)
            if parent.can_rename and not is_folder
            else self._filename
        )
        self._claim.enter_context(parent.claim(self._note))
        _write_note(parent, self._note, name, self._series)
        parent.inside(name).make()
        return self._token, name, str(parent)

    def _wait_for_reports(self) -> list[Any]:
        reports, pause = {}, 0.01
        self.give_up_in(deadline_seconds())
        while True:
            present = self._folder.entries()
            for rank in range(self._size):
                if rank not in reports and self._report(rank) in present:
                    # Where files are written in place, it may be there in part.
                    with suppress(json.JSONDecodeError), self._folder.open(self._report(rank)) as file:
                        reports[rank] = json.load(file)
            if not (missing := [rank for rank in range(self._size) if rank not in reports]):
                return [reports[rank] for rank in range(self._size)]
            if time.monotonic() >= self._gives_up_at:
                raise TimeoutError(
                    f"{self._filename} is not saved: the part of {name_ranks(missing)} did not arrive"
                )
            self._is_hurried.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            self._is_hurried.clear()


def check_shared(folder: Folder, series: str, channel: Channel, writer: int, tag: str) -> None:
    """Raises on all ranks unless each can write where the writer does. Every rank calls it."""
    draft = Draft(folder, series, temporary_name(series, "trial"), channel, writer, tag)
    with channel.guard(tag):
        draft.write_part(Contents(None, None))
    channel.gather(tag)
    if channel.rank == writer:
        draft.discard()


def not_shared_error(ranks: list[int], writers_place: str) -> ValueError:
    return ValueError(
        f"Each rank writes and reads its own part of a sharded checkpoint, but the writer's folder "
        f"{writers_place} is not the one on {name_ranks(ranks)}. Give all ranks "
        "the same shared folder or URL, or pass sharded=False to gather one ordinary file."
    )


def remove(folder: Folder, filename: str, series: str) -> None:
    """What the user has put into the checkpoint's folder stays, and so does what a link leads to."""
    if folder.is_link(filename):
        folder.remove(filename)
        return
    note = _note_name(series, secrets.token_hex(index.TOKEN_BYTES))
    # A full disk must not prevent a removal.
    with suppress(OSError):
        _write_note(folder, note, filename, series)
    folder.inside(filename).remove(index.INDEX)
    _keep_only(folder.inside(filename), None)
    folder.remove(note)


def clear_leftovers(folder: Folder, series: str) -> None:
    """Those of a job that was killed while it wrote or removed a checkpoint of this series."""
    for note in (name for name in folder.entries() if fnmatchcase(name, _note_name(series, "*"))):
        with suppress(OSError), folder.claim(note) as is_in_use:
            if not is_in_use:
                _clear(folder, note, series)


def _check_all_written(reports: list[Any]) -> None:
    if failures := {rank: report["failure"] for rank, report in enumerate(reports) if "failure" in report}:
        kind = NanInPartError if set(failures.values()) == {_NAN} else OSError
        raise kind(f"The part of {name_ranks(failures)} was not written")


def _clear(parent: Folder, note: str, series: str) -> None:
    if (name := _target_of(parent, note)) and parent.entries().get(name):
        folder = parent.inside(name)
        if fnmatchcase(name, temporary_name(series, "*")):
            folder.remove(index.INDEX)
        # With a damaged index, nothing says which files are wanted.
        with suppress(DamagedFileError):
            _keep_only(folder, index.token_of(folder))
    parent.remove(note)


def _keep_only(folder: Folder, token: str | None) -> None:
    """Leaves the files of the committed save, if there is one, and those that are not instep's."""
    names = folder.entries()
    if token is None:
        folder.remove(index.STOCK_METADATA)
    elif (waiting := index.waiting_metadata(token)) in names:
        with folder.open(waiting) as source, folder.writing(index.STOCK_METADATA) as file:
            shutil.copyfileobj(source, file)
    for name in names:
        is_wanted = token is not None and name.startswith(token) and name.endswith(".distcp")
        if (index.OF_A_SAVE.fullmatch(name) or fnmatchcase(name, ".instep-*.tmp")) and not is_wanted:
            folder.remove(name)
    if token is None:
        folder.remove_if_empty()


def _note_name(series: str, token: str) -> str:
    return f".instep-{key_of(series)}-{token}.unfinished"


def _write_note(folder: Folder, note: str, target: str, series: str) -> None:
    with folder.writing(note, series) as file:
        file.write(json.dumps(target).encode())


def _target_of(folder: Folder, note: str) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError, json.JSONDecodeError), folder.open(note) as file:
        return json.load(file)
    return None
