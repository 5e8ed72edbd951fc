"""One series of checkpoints, as all ranks see it. One uses the store, and tells the others how it went."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ...common.nested import map_tensors
from ...distributed.exchange.channel import Channel
from ...distributed.exchange.long_work import long_work
from ..engine.run import Run
from . import payload
from .naming import Naming
from .resume.record import capture_record, find_nan_in_record, find_unloadable_in_record
from .retention import Item, Retention, state_of
from .stores.base import Contents, DamagedFileError, Label, Listing, Store

T = TypeVar("T")

_MOST_TRIES = 50
_CURE_FOR_TWO_JOBS = (
    "Jobs that share a series overwrite, remove and resume from each other's files. "
    "Give each a folder or a filename_prefix of its own."
)


@dataclass
class Kept:
    """What a series remembers between saves. It is the same on all ranks.

    Attributes:
        serial: That of the newest file. None until the store has been looked at.
        permanent: The names of those that were saved while there was no limit, and are never removed.
        ignores_store: What earlier runs left there is not taken over.
        writers_folder: Where the files are, as the writer names it.
    """

    items: list[Item] = field(default_factory=list)
    serial: int | None = None
    permanent: set[str] = field(default_factory=set)
    ignores_store: bool = False
    writers_folder: Path | None = None


@dataclass(frozen=True)
class Save:
    """What is to be saved. ``step`` and ``score`` are the same on all ranks."""

    objects: Mapping[str, Any]
    trainer: Run | None
    step: float | None
    score: float | None
    include_self: bool
    job: str


@dataclass(frozen=True)
class Series:
    """Checkpoints whose names differ in step and score alone. Every rank calls each public method."""

    kept: Kept
    store: Store
    naming: Naming
    retention: Retention
    channel: Channel
    writer: int
    tag: str

    @long_work("saving a checkpoint")
    def save(self, save: Save, serial: int) -> bool:
        """Returns whether a checkpoint was written, and raises on all ranks if that failed."""
        channel, record = self.channel, None
        item = self.retention.item(self.naming.filename(save.step, save.score), save.step, save.score)
        if not self.retention.admits(self.kept.items, item):
            return False
        with channel.guard(self.tag):
            states = payload.collect(save.objects, self.writer, channel.rank)
            if save.trainer is not None and self.store.can_resume:
                record = capture_record(save.trainer, save.objects, states, channel, self.writer, self.tag)
            # No file may change until every rank is known to have got this far.
            channel.gather(self.tag)
            outcome = self._write(save, item, serial, states, record) if self._is_writer else None
        is_written, texts = self._from_writer(outcome)
        if is_written:
            self.kept.items, self.kept.serial = self.retention.split(self.kept.items, item)[0], serial
        for text in texts:
            warnings.warn(text, stacklevel=1)
        return is_written

    def _write(self, save: Save, item: Item, serial: int, states: Any, record: Any) -> tuple[bool, list[str]]:
        """On the writer. Nothing is removed until the new checkpoint is safe. Returns what to warn of too."""
        naming, retention, texts = self.naming, self.retention, self._signs_of_other_jobs(save.job)
        states, record = map_tensors(lambda tensor: tensor.cpu(), (states, record))
        if place := payload.find_nan(save.objects, states) or find_nan_in_record(record):
            return False, [*texts, f"Checkpoint does not save {item.filename}: there is NaN in {place}"]
        if self.store.can_resume and (
            place := payload.find_unloadable(states) or find_unloadable_in_record(record)
        ):
            texts.append(
                f"The files {naming.series} will not resume, or open with weights_only=True, because "
                f"of {place}. Make it plain data, or allow it with torch.serialization.add_safe_globals."
            )
        staying, going = retention.split(self.kept.items, item)
        contents = Contents(payload.lay_out(states, state_of(staying) if save.include_self else None), record)
        is_permanent = retention.n_saved is None
        label = Label(
            naming.series,
            item.filename,
            serial,
            save.step,
            save.score,
            retention.mode,
            is_permanent,
            save.job,
        )
        metadata = {"basename": naming.basename, "score_name": naming.score_name, "priority": item.priority}
        self.store.save(contents, label, metadata).result()
        for old in (each for each in going if each.filename not in self.kept.permanent):
            try:
                self.store.remove(old.filename)
            except OSError as error:
                warnings.warn(f"Checkpoint could not remove {old.filename}: {error}", stacklevel=1)
        return True, texts

    def _signs_of_other_jobs(self, job: str) -> list[str]:
        # A file that cannot be read is no reason not to save.
        with suppress(OSError, ValueError):
            if _despite_removals(lambda: self.store.new_from_other_jobs(self.naming, job)):
                return [f"Another job has written {self._files} during this run. {_CURE_FOR_TWO_JOBS}"]
        return []

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Warns if another job is using the series, and lets the next one find this one."""
        with ExitStack() as stack:
            with long_work("looking through its checkpoints"), self.channel.guard(self.tag):
                if self._is_writer and stack.enter_context(self.store.claim(self.naming)):
                    problem = f"Another job that is still running writes {self._files}"
                    warnings.warn(f"{problem}. {_CURE_FOR_TWO_JOBS}", stacklevel=1)
            yield

    @long_work("looking through its checkpoints")
    def check_writable(self) -> None:
        """On the writer. The others hear of an error in place of their next exchange."""
        with self.channel.guard(self.tag):
            if self._is_writer:
                self.store.check_writable(self.naming)

    @property
    def _files(self) -> str:
        return os.path.join(os.path.dirname(self.store.locate("_")), self.naming.series)

    @long_work("looking through its checkpoints")
    def take_over(self, step: float | None, refuses_later: bool) -> None:
        """Before the first save of a run that did not resume, takes over the files of earlier runs.

        Those from later steps are another run's. They are an error if ``refuses_later``, or else left alone.
        """
        with self.channel.guard(self.tag):
            listing, later = _despite_removals(self._list), []
            if self.retention.mode is None and not self.kept.ignores_store:
                later = [label.filename for label in self._own(listing) if (label.step or 0) > (step or 0)]
            if later and refuses_later:
                folder, newest = os.path.split(self.store.locate(later[-1]))
                raise ValueError(
                    f"This run is at step {step}, but {folder} has {newest} from another. "
                    "Pass resume=True, a new folder, or DiskSaver(folder, require_empty=False)."
                )
        self._recall(listing, later)

    def _list(self) -> Listing:
        listing = self.store.list(self.naming) if self._is_writer else Listing()
        # A damaged file must not hold a place among the best.
        for label in self._own(listing):
            if self.retention.mode is not None and not label.is_permanent:
                self._is_intact(label.filename, listing)
        return listing

    def _own(self, listing: Listing) -> list[Label]:
        """Those that a Checkpoint like this one wrote, oldest first. No other is ever removed."""
        own = (self.naming.series, self.retention.mode)
        labels = (label for name, label in listing.labels.items() if label.filename == name)
        return sorted(
            (each for each in labels if (each.series, each.mode) == own), key=lambda each: each.serial
        )

    def _is_intact(self, filename: str, listing: Listing) -> bool:
        try:
            self.store.verify(filename)
        except DamagedFileError as error:
            listing.damage[filename] = str(error)
        return filename not in listing.damage

    def _recall(self, listing: Listing, passed_over: Sequence[str] = ()) -> None:
        """Takes over what the writer has listed."""
        own, kept = self._own(listing), self.kept
        # What one Checkpoint keeps for good, another with a limit must not remove.
        items = [
            tuple(self.retention.item(label.filename, label.step, label.score))
            for label in own
            if label.filename not in (*listing.damage, *passed_over)
            and (self.retention.n_saved is None or not label.is_permanent)
        ]
        found = self.store.locate("_")
        folder = str(found.parent.absolute()) if isinstance(found, Path) else None
        news = (items, own[-1].serial if own else 0, listing.damage, folder)
        items, serial, damage, folder = self._from_writer(news)
        kept.writers_folder = folder and Path(folder)
        kept.serial = max(serial, kept.serial or 0)
        kept.items = [item for item in kept.items if item.filename not in damage]
        if not kept.ignores_store:
            kept.items = self.retention.merged([Item(*item) for item in items], kept.items)
        for text in damage.values():
            warnings.warn(f"{text}, so Checkpoint passes over it", stacklevel=1)

    @property
    def _is_writer(self) -> bool:
        return self.channel.rank == self.writer

    def _from_writer(self, value: Any) -> Any:
        return self.channel.gather(self.tag, value)[self.writer]


def load_newest(all_series: Sequence[Series]) -> tuple[Path | str, Contents] | None:
    """The newest intact checkpoint, if any. Each series also takes over the files of earlier runs."""
    first = all_series[0]

    def load() -> tuple[Path | str, Contents] | None:
        try:
            listed, newest = _despite_removals(lambda: _newest_intact(all_series))
        except FileNotFoundError as error:
            # The writer alone has seen it, so it must not start over.
            raise OSError(f"Checkpoint cannot list {first._files}: {error}") from error
        for series, listing in listed:
            series._recall(listing)
        if (filename := first._from_writer(newest)) is None:
            return None
        return first.store.locate(filename), first.store.load(
            filename, first.channel, first.writer, first.tag
        )

    return _despite_removals(load)


def _newest_intact(all_series: Sequence[Series]) -> tuple[list[tuple[Series, Listing]], str | None]:
    listed = [(series, series._list()) for series in all_series]
    # ignite's files are older than any of ours.
    found = [(0, name, *pair) for pair in listed for name in pair[1].unlabelled]
    found += [(label.serial, label.filename, *pair) for pair in listed for label in pair[0]._own(pair[1])]
    newest_first = sorted(found, key=lambda each: each[0])[::-1]
    newest = next(
        (name for _, name, series, listing in newest_first if series._is_intact(name, listing)), None
    )
    return listed, newest


def _despite_removals(read: Callable[[], T]) -> T:
    """Another job may replace a file with a newer one between the listing and the reading."""
    for _ in range(_MOST_TRIES - 1):
        with suppress(FileNotFoundError):
            return read()
    return read()
