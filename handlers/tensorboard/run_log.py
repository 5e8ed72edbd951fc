"""The log of one folder, which all its handlers share: one writer, and each step of a tag once."""

import math
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ignite.engine import Engine

from ...common.urls import joined, redacted
from ...distributed.exchange.long_work import long_work
from .event_file import Event, EventFile, Logged, read_logged, restart_markers
from .event_pieces import EventPieces

_logs: dict[Path | str, "RunLog"] = {}


def log_of(folder: Path | str) -> "RunLog":
    """Only the rank that writes comes here, so nothing of another rank is shared."""
    key = folder if isinstance(folder, Path) else joined(folder, "")
    return _logs.get(key) or _logs.setdefault(key, RunLog(folder))


class RunLog:
    """Keeps track of the steps in ``folder``. A failed write is a warning, and never an error.

    Attributes:
        starts: The engines whose run has started but has logged nothing yet. Each has a function that
            gives the step which it started from.
    """

    def __init__(self, folder: Path | str) -> None:
        self.starts: weakref.WeakKeyDictionary[Engine, Callable[[Engine], int]] = weakref.WeakKeyDictionary()
        self._folder = folder
        self._file = EventFile(folder) if isinstance(folder, Path) else EventPieces(folder)
        self._runs_under_way = 0
        self._trainer: Callable[[], Engine | None] = lambda: None
        self._iteration = 0
        self._last_steps: dict[str, int] = {}
        self._own_tags: set[str] = set()
        self._unwritten_markers: list[Any] = []
        self._is_loaded = self._has_warned = self._was_cut_off = False

    def would_hide_all(self, trainer: Engine) -> bool:
        """Whether that run starts from step 0, in a folder that has later steps."""
        if trainer not in self.starts or self.starts[trainer](trainer):
            return False
        with suppress(OSError):
            return any(self._read(math.inf).last_steps.values())
        return False

    def follow(self, trainer: Engine, step: int) -> None:
        """Comes before each write at a trainer's ``step``. Hides what a resumed run is about to redo."""
        if (start_of := self.starts.pop(trainer, None)) is not None:
            start = start_of(trainer)
            # Step 0 stays only if it is this job's own evaluation of the untrained model.
            self._restart(start + 1 if start or (self._is_loaded and not self._iteration) else 0)
        elif self._trainer() is not trainer or trainer.state.iteration < self._iteration:
            self._restart(step)
        self._trainer, self._iteration = weakref.ref(trainer), trainer.state.iteration

    def free_step(self, prefix: str) -> int:
        """A step for results that belong to no trainer: the last in the folder, or the next if taken."""
        self._load(before=math.inf)
        steps = (step + tag.startswith(prefix) for tag, step in self._last_steps.items())
        return max(steps, default=0)

    def write(self, step: int, values: Sequence[Any]) -> list[str]:
        """Writes the summary values, and returns the tags for which this run has used that step already."""
        taken = {value.tag for value in values if self._last_steps.get(value.tag, -math.inf) >= step}
        fresh = [value for value in values if value.tag not in taken]
        events = [Event(wall_time=time.time(), step=step, summary={"value": fresh})] if fresh else []
        if events or self._unwritten_markers:
            with self._warning_of_errors():
                self._file.append([*self._unwritten_markers, *events])
                self._unwritten_markers = []
                self._last_steps.update({value.tag: step for value in fresh})
                self._own_tags.update(value.tag for value in fresh)
        return sorted(taken & self._own_tags)

    def sync(self) -> None:
        """At the end of a run, which may be inside another."""
        with self._warning_of_errors():
            self._file.sync()
            if not self._runs_under_way:
                self._file.finish()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For the length of a run. When the outermost ends, in whatever way, nothing is left in memory."""
        self._runs_under_way += 1
        try:
            yield
        finally:
            self._runs_under_way -= 1
            self.sync()

    def _restart(self, step: int) -> None:
        self._has_warned = False
        self._unwritten_markers = restart_markers(step, self._load(before=step))
        if self._was_cut_off and (last := max(self._last_steps.values(), default=0)) < step - 1:
            warnings.warn(
                f"The log in {redacted(self._folder)} ends at step {last}, and this run goes on from step "
                f"{step}. The last job ended before it could upload what it logged in between.",
                stacklevel=1,
            )

    def _load(self, before: float) -> dict[str, str]:
        """Returns the tags that have later steps."""
        self._is_loaded, self._last_steps, self._own_tags, later_tags = True, {}, set(), {}
        with self._warning_of_errors():
            self._last_steps, later_tags, has_open_end = self._read(before)
            if isinstance(self._file, EventPieces):
                self._was_cut_off = has_open_end and not self._file.is_under_way
        return later_tags

    @long_work("reading TensorBoard's events")
    def _read(self, before: float) -> Logged:
        return read_logged(self._file.catch_up(), before)

    @contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"TensorBoard cannot write to {redacted(self._folder)}: {error}. "
                    "The run goes on, and is logged again once writing works.",
                    stacklevel=1,
                )
