"""Decides, alike on all ranks, whether this moment is saved and as what."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers.checkpoint import CheckpointEvents

from ...distributed.discovery import GroupLike, channel_of, resolve
from ...distributed.exchange.channel import Channel
from ..engine.phases import Phase, add_in_phase, keep_in_order
from ..engine.progress import tracker_of
from ..engine.run import resuming, run_by
from ..engine.scores import Score
from ..engine.stopping import has_diverged
from .fetch import fetch_newest
from .naming import Naming
from .resume.companions import handlers_around
from .resume.resumer import Contents, Resumer, find_trainer
from .saving import Save
from .series import Series

_STEP_ENDS = (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)


@dataclass(eq=False)
class Keeper:
    """The working part of `Checkpoint`.

    Attributes:
        naming: Asked at each save, since ignite lets users change the parts of a name at any time.
        guards_earlier_runs: It is an error to start afresh among the files of a run that got further.
    """

    series: Series
    naming: Callable[[], Naming]
    score: Score | None
    step_transform: Callable[[Engine, Any], Any] | None
    include_self: bool
    guards_earlier_runs: bool
    group: GroupLike

    def __post_init__(self) -> None:
        # A stopped run has no score, so where files are ranked it is saved apart from them.
        ranked = self.series
        self.endings = ranked if self.score is None else Series(ranked.saver, ranked.writer, 1, None, False)
        self.objects: Mapping[str, Any] = {}
        self.trainer: Engine | None = None
        self.usual_event: Any = Events.ITERATION_COMPLETED
        self._resumer: Resumer | None = None
        self._saved_at: Any = None
        self._is_ending_step = False
        self._waiting: tuple[Engine, Save] | None = None

    def take(self, objects: Mapping[str, Any]) -> None:
        self.objects, self.trainer = objects, find_trainer(objects)
        if self.trainer is not None:
            tracker_of(self.trainer)
            register_events(self.trainer)

    def resume(self, trainer: Engine) -> None:
        self._resumer = Resumer(trainer, self.objects, self._fetch, self.group)
        add_in_phase(trainer, _STEP_ENDS[0] | _STEP_ENDS[1], self._step_ends, Phase.CLEAR)
        add_in_phase(trainer, _STEP_ENDS[0] | _STEP_ENDS[1], self._save_waiting, Phase.SAVE)
        add_in_phase(trainer, Events.TERMINATE | Events.COMPLETED, self._save_ending, Phase.SAVE)

    def save(self, engine: Engine) -> None:
        keep_in_order(engine)
        if (event := engine.last_event_name) is Events.TERMINATE:
            self._save_ending(engine)
            return
        if event in _STEP_ENDS:
            self.usual_event = event
        if (save := self._plan(engine, self.series, event)) is None:
            return
        # While the trainer validates, only some of its event's handlers have run. That cannot be resumed.
        if self._is_ending_step and self.trainer not in (None, engine) and not _has_raised(self.trainer):
            self._waiting = engine, save
        else:
            self._carry_out(engine, save)

    def _step_ends(self, trainer: Engine) -> None:
        self._is_ending_step = True

    def _save_waiting(self, trainer: Engine) -> None:
        self._is_ending_step = False
        if (waiting := self._waiting) is not None:
            self._waiting = None
            if not has_diverged(trainer):
                self._carry_out(*waiting)

    def _save_ending(self, engine: Engine) -> None:
        """The step is counted as at the usual event, so that one step has one name."""
        moment = self._moment()
        resumed_at = self._resumer and self._resumer.resumed_at
        is_saved = moment is not None and (moment == self._saved_at or moment[1] == resumed_at)
        if not is_saved and (save := self._plan(engine, self.endings, self.usual_event)):
            self._carry_out(engine, save)

    def _moment(self) -> tuple[int, Any] | None:
        if self.trainer is None:
            return None
        tracker = tracker_of(self.trainer)
        return (progress := tracker.progress(self.trainer)) and (tracker.runs, progress)

    def _fetch(self) -> Contents | None:
        self._waiting, self._is_ending_step = None, False
        # A run that has ended never validates again, yet its best files must be known.
        handlers = handlers_around(self.trainer) if self.trainer else []
        for other in (getattr(handler, "_keeper", None) for handler in handlers):
            if (
                isinstance(other, Keeper)
                and other is not self
                and other.score
                and other.series.serial is None
            ):
                other.series.take_over(other.naming(), None, False, *other._channel_and_tag())
        both = [(series, self._naming_of(series)) for series in dict.fromkeys([self.series, self.endings])]
        return fetch_newest(both, resolve(self.group), self._channel_and_tag()[1])

    def _plan(self, engine: Engine, series: Series, event: Any) -> Save | None:
        """Agrees on the step and the score. None if this state is not one to keep."""
        channel, tag = self._channel_and_tag()
        trainer, naming = self.trainer or run_by(engine) or engine, self._naming_of(series)
        if trainer in resuming or has_diverged(trainer):
            return None
        with channel.guard(tag):
            if not self.objects:
                raise ValueError("There is nothing to save: to_save is empty")
            step = self._step(engine, trainer, event, series)
        step = channel.gather(tag, step)[series.writer]
        score = self.score.agree(engine, channel, tag) if self.score and series.mode else None
        if series.serial is None:
            series.take_over(naming, step, self.guards_earlier_runs and series is self.series, channel, tag)
        if score is not None and math.isnan(score):
            warnings.warn(f"{tag} does not save: the score is NaN", stacklevel=1)
            return None
        return Save(self.objects, self.trainer, series, naming, step, score, self.include_self)

    def _step(self, engine: Engine, trainer: Engine, event: Any, series: Series) -> float | None:
        if self.step_transform is None or series is not self.series:
            return trainer.state.iteration if series.mode is None else None
        step = self.step_transform(engine, event)
        if not isinstance(step, Real):
            raise TypeError(f"global_step_transform must return a number, got {step!r}")
        return int(step) if isinstance(step, Integral) else float(step)

    def _carry_out(self, engine: Engine, save: Save) -> None:
        # The two series share one count, so that the newest file of either can be told.
        save.series.serial = max(self.series.serial or 0, self.endings.serial or 0)
        if not save.carry_out(*self._channel_and_tag()):
            return
        self._saved_at = self._moment()
        register_events(engine)
        # The handlers that follow may ask which event this is.
        event = engine.last_event_name
        engine.fire_event(CheckpointEvents.SAVED_CHECKPOINT)
        engine.last_event_name = event

    def _naming_of(self, series: Series) -> Naming:
        return self.naming() if series is self.series else self.naming().for_endings()

    def _channel_and_tag(self) -> tuple[Channel, str]:
        channel = channel_of(self.group)
        if self.series.writer >= channel.size:
            raise ValueError(f"save_on_rank must be from 0 to {channel.size - 1}, got {self.series.writer}")
        return channel, f"Checkpoint({self.naming().series!r}, n_saved={self.series.retention.n_saved})"


def register_events(engine: Engine) -> None:
    if not engine.has_registered_events(CheckpointEvents.SAVED_CHECKPOINT):
        engine.register_events(*CheckpointEvents)


def _has_raised(trainer: Any) -> bool:
    """A run that raised never gets to the end of its event."""
    return not getattr(trainer._internal_run_generator, "gi_running", True)
