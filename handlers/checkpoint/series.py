"""One series of files, as all ranks see it. One rank touches them, and tells the others how it went."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ignite.handlers.checkpoint import BaseSaveHandler

from ...distributed.exchange.channel import Channel
from .folder import Survey, survey
from .naming import Naming
from .retention import Item, Retention
from .stores.disk import EXTRAS, DiskSaver
from .stores.zip_format import Label


class Series:
    """Keeps the best files by ``mode``, "max" or "min", or the newest if that is None.

    Attributes:
        serial: That of the newest file. None until the folder has been looked at.
    """

    def __init__(
        self, saver: Callable[..., Any], writer: int, n_saved: int | None, mode: str | None, or_equal: bool
    ) -> None:
        self.saver, self.writer, self.mode = saver, writer, mode
        self.retention = Retention(n_saved, mode is not None, or_equal)
        self.serial: int | None = None
        self._forgets_folder = False

    def item(self, filename: str, step: float | None, score: float | None) -> Item:
        priority = (step or 0) if score is None else -score if self.mode == "min" else score
        return Item(priority, filename)

    def look(self, naming: Naming) -> Survey | None:
        """On the writer: what is in the folder, if there is one."""
        if not isinstance(self.saver, DiskSaver):
            return None
        self.saver._prepare()
        self.saver._remove_leftovers(naming.series)
        found = survey(self.saver.dirname, naming, self.mode)
        # A damaged file must not hold a place among the best.
        for label in found.own:
            if self.mode is not None and not label.is_permanent:
                found.is_intact(label.filename)
        return found

    def take_over(self, naming: Naming, step: float | None, strict: bool, channel: Channel, tag: str) -> None:
        """On every rank, before the first save of a run that did not resume.

        Files from later steps are another run's. They are an error if ``strict``, and else left alone.
        """
        with channel.guard(tag):
            found = self.look(naming) if channel.rank == self.writer else None
            if found is not None and self.mode is None and not self._forgets_folder:
                found.later = [label.filename for label in found.own if (label.step or 0) > (step or 0)]
                if found.later and strict:
                    raise ValueError(
                        f"This run is at step {step}, but {found.folder} has {found.later[-1]} from "
                        "another. Pass resume=True, a new folder, or DiskSaver(folder, require_empty=False)."
                    )
        self.recall(found, channel, tag)

    def recall(self, found: Survey | None, channel: Channel, tag: str) -> None:
        """On every rank: takes over the files that the writer ``found``."""
        news = None
        if found is not None:
            # What one Checkpoint keeps for good, another with a limit must not remove.
            items = [
                tuple(self.item(label.filename, label.step, label.score))
                for label in found.own
                if label.filename not in (*found.damage, *found.later)
                and (self.retention.n_saved is None or not label.is_permanent)
            ]
            news = items, max((label.serial for label in found.own), default=0), found.damage
        items, serial, damage = channel.gather(tag, news)[self.writer] or ([], 0, {})
        self.serial = max(serial, self.serial or 0)
        self.retention.items = [item for item in self.retention.items if item.filename not in damage]
        if not self._forgets_folder:
            self.retention.remember(Item(*item) for item in items)
        for text in damage.values():
            warnings.warn(f"{text}, so Checkpoint passes over it", stacklevel=1)

    def write(self, payload: Any, run: Any, naming: Naming, step: float | None, score: float | None) -> None:
        """On the writer. Nothing is removed until the new file is safe."""
        item = self.item(naming.filename(step, score), step, score)
        metadata = {"basename": naming.basename, "score_name": naming.score_name, "priority": item.priority}
        if isinstance(self.saver, DiskSaver):
            serial, is_permanent = (self.serial or 0) + 1, self.retention.n_saved is None
            label = Label(naming.series, item.filename, serial, step, score, self.mode, is_permanent)
            metadata[EXTRAS] = label, run
        _call(self.saver, payload, item.filename, metadata)
        if isinstance(self.saver, BaseSaveHandler):
            for old in self.retention.split(item)[1]:
                try:
                    self.saver.remove(old.filename)
                except OSError as error:
                    warnings.warn(f"Checkpoint could not remove {old.filename}: {error}", stacklevel=1)

    def forget(self) -> None:
        self.retention.items, self._forgets_folder = [], True

    def note_written(self, item: Item) -> None:
        """On every rank, once the writer has said that it succeeded."""
        self.retention.items = self.retention.split(item)[0]
        self.serial = (self.serial or 0) + 1


def _call(saver: Callable[..., Any], payload: Any, filename: str, metadata: Mapping[str, Any]) -> None:
    """A plain function need not take the metadata."""
    arguments = (payload, filename, metadata)
    try:
        inspect.signature(saver).bind(*arguments)
    except TypeError:
        arguments = arguments[:2]
    saver(*arguments)
