"""One series of checkpoints, as all ranks see it.

One rank, the writer, uses the store and tells the others how it went.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ...common.urls import redacted
from ...distributed.exchange.broadcast import broadcast
from ...distributed.exchange.channel import Channel
from ...distributed.exchange.long_work import long_work
from .naming import Naming
from .retention import Item, Retention
from .stores.base import Contents, DamagedFileError, Label, Listing, Store
from .stores.disk import DiskStore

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
class Series:
    """Checkpoints whose names differ in step and score alone. Methods that are long work communicate."""

    kept: Kept
    store: Store
    naming: Naming
    retention: Retention
    channel: Channel
    writer: int
    tag: str

    def item(self, step: float | None, score: float | None) -> Item:
        return self.retention.item(self.naming.filename(step, score), step, score)

    def label(self, serial: int, step: float | None, score: float | None, job: str) -> Label:
        mode, is_permanent = self.retention.mode, self.retention.n_saved is None
        filename = self.naming.filename(step, score)
        return Label(self.naming.series, filename, serial, step, score, mode, is_permanent, job)

    def metadata(self, item: Item) -> dict[str, Any]:
        """ignite's, for the user's own handlers."""
        return {
            "basename": self.naming.basename,
            "score_name": self.naming.score_name,
            "priority": item.priority,
        }

    def store_for_shards(self) -> DiskStore:
        if not (isinstance(self.store, DiskStore) and self.store.is_plain_folder):
            raise TypeError(
                f"A sharded checkpoint is a folder that all ranks write, so it cannot go through "
                f"{type(self.store.save_handler).__name__}. Pass a folder, a URL or a plain DiskSaver, or "
                "pass sharded=False to gather one ordinary file."
            )
        return self.store

    def signs_of_other_jobs(self, job: str) -> list[str]:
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
                if self.is_writer and stack.enter_context(self.store.claim(self.naming)):
                    problem = f"Another job that is still running writes {self._files}"
                    warnings.warn(f"{problem}. {_CURE_FOR_TWO_JOBS}", stacklevel=1)
            yield

    @long_work("looking through its checkpoints")
    def check_writable(self, is_sharded: bool) -> None:
        """Raises on all ranks if a save is sure to fail."""
        with self.channel.guard(self.tag):
            if self.is_writer:
                self.store.check_writable(self.naming)
            if any(self.channel.gather(f"the start of {self.tag}", is_sharded)):
                self.store_for_shards().check_shared(self.naming, self.channel, self.writer, self.tag)

    @property
    def _files(self) -> str:
        return redacted(os.path.join(os.path.dirname(self.store.locate("_")), self.naming.series))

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
                folder, newest = os.path.split(redacted(self.store.locate(later[-1])))
                raise ValueError(
                    f"This run is at step {step}, but {folder} has {newest} from another. "
                    "Pass resume=True, a new folder, or DiskSaver(folder, require_empty=False)."
                )
        self._recall(listing, later)

    def _list(self) -> Listing:
        """What the writer finds, on all ranks."""
        try:
            found = (
                asdict(_despite_removals(lambda: self.store.list(self.naming))) if self.is_writer else None
            )
        except FileNotFoundError as error:
            # The writer alone has seen it, so it must not start over.
            raise OSError(f"Checkpoint cannot list {self._files}: {error}") from error
        found = broadcast(self.channel, self.tag, found, self.writer)
        listing = Listing(
            **found | {"labels": {name: Label(**each) for name, each in found["labels"].items()}}
        )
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
            self.store.verify(filename, self.channel, self.writer, self.tag)
        except DamagedFileError as error:
            listing.damage[filename] = str(error)
        return filename not in listing.damage

    def _recall(self, listing: Listing, passed_over: Sequence[str] = ()) -> None:
        """Takes over what is listed."""
        own, kept = self._own(listing), self.kept
        # What one Checkpoint keeps for good, another with a limit must not remove.
        items = [
            self.retention.item(label.filename, label.step, label.score)
            for label in own
            if label.filename not in (*listing.damage, *passed_over)
            and (self.retention.n_saved is None or not label.is_permanent)
        ]
        found = self.store.locate("_")
        folder = self.from_writer(str(found.parent.absolute()) if isinstance(found, Path) else None)
        kept.writers_folder = folder and Path(folder)
        kept.serial = max(own[-1].serial if own else 0, kept.serial or 0)
        kept.items = [item for item in kept.items if item.filename not in listing.damage]
        if not kept.ignores_store:
            kept.items = self.retention.merged(items, kept.items)
        for text in listing.damage.values():
            warnings.warn(f"{text}, so Checkpoint passes over it", stacklevel=1)

    @property
    def is_writer(self) -> bool:
        return self.channel.rank == self.writer

    def from_writer(self, value: Any) -> Any:
        return self.channel.gather(self.tag, value)[self.writer]


def load_newest(all_series: Sequence[Series]) -> tuple[Path | str, Contents] | None:
    """The newest intact checkpoint, if any. Each series also takes over the files of earlier runs."""
    first = all_series[0]

    def load() -> tuple[Path | str, Contents] | None:
        listed, filename = _newest_intact(all_series)
        for series, listing in listed:
            series._recall(listing)
        if filename is None:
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
