"""`Checkpoint`: its arguments, and when it saves."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.handlers.checkpoint import CheckpointEvents

from ...distributed.arguments import check_callable, check_choice, check_int
from ...distributed.discovery import GroupLike, channel_of, resolve
from ...distributed.exchange import Channel
from ..engines import check_engine, trainer_of
from ..ordering import Phase, add_in_phase, keep_in_order
from ..scores import Score, ScoreSource
from ..stopping import stop_reason
from . import loading, payload
from .disk import DiskSaver, as_saver
from .fetch import fetch_newest
from .naming import Naming, default_pattern
from .progress import Progress, tracker_of
from .resume import Contents, Resumer, find_trainer
from .retention import Item
from .saving import Save, kept_items, kept_state
from .series import Series

_STEP_ENDS = (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)


class Checkpoint:
    """Saves objects, keeps the newest or the best files, and resumes from them. Every rank must run it.

    One rank writes. When a call returns the file exists, and if the write fails all ranks raise.

    Args:
        to_save: Objects with a ``state_dict``, by name.
        save_handler: A folder, a `DiskSaver`, or a callable ``(checkpoint, filename[, metadata])``.
        score_function: A metric's name, or a function of the engine. With it the best files are kept.
        score_name: The score's name in file names. Alone, it is the metric to score by.
        n_saved: How many files to keep, or None for all.
        global_step_transform: ``(engine, event) -> step``, for the file names.
        filename_pattern: May use filename_prefix, name, global_step, score_name, score and ext.
        include_self: Put this handler's state in the file too, under "checkpointer".
        greater_or_equal: A score that ties with the worst one kept replaces it.
        save_on_rank: The rank that writes, unless a `DiskSaver` names it.
        mode: "max" if a higher score is better, or "min".
        resume: Whenever the Engine in ``to_save`` starts, go on from the newest intact file. Also save
            when it stops or finishes.
    """

    SAVED_CHECKPOINT = CheckpointEvents.SAVED_CHECKPOINT
    Item = Item
    load_objects = staticmethod(loading.load_objects)
    get_default_score_fn = staticmethod(loading.get_default_score_fn)
    setup_filename_pattern = staticmethod(default_pattern)
    _phase = Phase.SAVE

    def __init__(
        self,
        to_save: Mapping[str, Any],
        save_handler: str | os.PathLike[str] | Callable[..., Any],
        filename_prefix: str = "",
        score_function: ScoreSource | None = None,
        score_name: str | None = None,
        n_saved: int | None = 1,
        global_step_transform: Callable[[Engine, Any], Any] | None = None,
        filename_pattern: str | None = None,
        include_self: bool = False,
        greater_or_equal: bool = False,
        save_on_rank: int = 0,
        *,
        mode: str = "max",
        resume: bool = False,
        group: GroupLike = None,
    ) -> None:
        check_choice("mode", mode, ("max", "min"))
        if global_step_transform is not None:
            check_callable("global_step_transform", global_step_transform)
        source = score_name if score_function is None else score_function
        self._score = None if source is None else Score(source)
        if self._score is None and mode == "min":
            raise ValueError("mode='min' needs a score: pass score_function or score_name")
        self.score_name = source if score_name is None and isinstance(source, str) else score_name
        self.filename_prefix, self.filename_pattern, self.ext = filename_prefix, filename_pattern, "pt"
        self.n_saved = None if n_saved is None else check_int("n_saved", n_saved, minimum=1)
        self.global_step_transform, self.include_self = global_step_transform, include_self
        self._group, self._resumes = group, resume
        self._take(to_save)

        self.save_handler = saver = as_saver(save_handler, check_int("save_on_rank", save_on_rank, minimum=0))
        self.save_on_rank = saver.save_on_rank if isinstance(saver, DiskSaver) else save_on_rank
        self._guards_earlier_runs = isinstance(save_handler, str | os.PathLike)
        if isinstance(saver, DiskSaver):
            saver._path(self._naming().filename(0, 0))
        ranking = None if self._score is None else mode
        self._series = Series(saver, self.save_on_rank, self.n_saved, ranking, greater_or_equal)
        # A stopped run has no score, so where files are ranked it is saved apart from them.
        self._endings = self._series if ranking is None else Series(saver, self.save_on_rank, 1, None, False)
        self._usual_event: Any = Events.ITERATION_COMPLETED
        self._saved_at: Progress | None = None
        self._waiting: tuple[Engine, Save] | None = None
        if resume:
            self._hook_trainer()

    def attach(self, engine: Engine, *, event: Any = None) -> None:
        """Saves after each run of an evaluator, or each epoch of a trainer, unless ``event`` says when."""
        _register_events(check_engine("engine", engine))
        if not self.to_save:
            raise ValueError("There is nothing to save: to_save is empty")
        if event is None:
            self._usual_event = Events.EPOCH_COMPLETED
            add_in_phase(engine, Events.EPOCH_COMPLETED, self._if_trainer, Phase.SAVE)
            add_in_phase(engine, Events.COMPLETED, self._if_evaluator, Phase.SAVE)
        else:
            self._usual_event = next((each for each in State.event_to_attr if each == event), _STEP_ENDS[0])
            engine.add_event_handler(event, self)
            keep_in_order(engine)

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        keep_in_order(engine)
        if engine.last_event_name is Events.TERMINATE:
            self._save_ending(engine)
            return
        if engine.last_event_name in _STEP_ENDS:
            self._usual_event = engine.last_event_name
        if (save := self._plan(engine, self._series, engine.last_event_name)) is None:
            return
        # In the midst of the trainer's event, only some of its handlers have run.
        trainer = self._trainer
        if self._resumes and trainer and trainer is not engine and trainer.last_event_name in _STEP_ENDS:
            self._waiting = engine, save
        else:
            self._carry_out(engine, save)

    @property
    def last_checkpoint(self) -> Path | str | None:
        """The newest file, or the best if there is a score. It is the same on all ranks."""
        if not (items := self._series.retention.items or self._endings.retention.items):
            return None
        saver = self.save_handler
        return saver.dirname / items[-1].filename if isinstance(saver, DiskSaver) else items[-1].filename

    def reload_objects(
        self,
        to_load: Mapping[str, Any],
        load_kwargs: Mapping[str, Any] | None = None,
        **filename_components: Any,
    ) -> None:
        """`load_objects` from the file with that ``name``, ``global_step`` and ``score``."""
        if not isinstance(self.save_handler, DiskSaver):
            raise AttributeError(f"reload_objects needs a folder or a DiskSaver, got {self.save_handler!r}")
        step, score = filename_components.get("global_step"), filename_components.get("score")
        naming = self._naming(with_step=step is not None)
        naming = replace(naming, name=filename_components.get("name", naming.name))
        path = self.save_handler.dirname / naming.filename(step, score)
        self.load_objects(to_load, path, **(load_kwargs or {}))

    def reset(self) -> None:
        """Forgets the files saved so far, which stay where they are."""
        for series in (self._series, self._endings):
            series.retention.items, series.forgets_folder = [], True

    def state_dict(self) -> dict[str, Any]:
        return kept_state(self._series.retention.items)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the state of ignite's Checkpoint too. The files that it lists become this one's."""
        self._series.retention.items = kept_items(state_dict)

    def _take(self, to_save: Mapping[str, Any]) -> None:
        payload.check_objects("to_save", to_save, "state_dict")
        if self.include_self and payload.SELF_KEY in to_save:
            raise ValueError(f"With include_self, to_save cannot have the key {payload.SELF_KEY!r}")
        self.to_save, self._trainer = to_save, find_trainer(to_save)
        self._naming()
        if self._trainer is not None:
            tracker_of(self._trainer)
            _register_events(self._trainer)

    def _hook_trainer(self) -> None:
        if self._trainer is None:
            raise ValueError(
                "resume=True needs the trainer in to_save. Of several Engines, call it 'trainer'."
            )
        if not isinstance(self.save_handler, DiskSaver):
            raise TypeError(f"resume=True needs a folder or a DiskSaver, got {self.save_handler!r}")
        payload.check_objects("to_save", self.to_save, "load_state_dict")
        self._resumer = Resumer(self._trainer, self.to_save, self._fetch, self._group)
        add_in_phase(self._trainer, _STEP_ENDS[0] | _STEP_ENDS[1], self._save_waiting, Phase.SAVE)
        add_in_phase(self._trainer, Events.TERMINATE | Events.COMPLETED, self._save_ending, Phase.SAVE)

    def _naming(self, series: Series | None = None, with_step: bool | None = None) -> Naming:
        has_prefix, has_score = bool(self.filename_prefix), self._score is not None
        name = payload.name_of(self.to_save)
        if series is not None and series is not self._series:
            pattern = default_pattern(has_prefix, False, False)
            return Naming(pattern, self.filename_prefix, f"{name}_last", None, self.ext)
        if with_step is None:
            with_step = self.global_step_transform is not None or not has_score
        pattern = self.filename_pattern or default_pattern(
            has_prefix, has_score, self.score_name is not None, with_step
        )
        return Naming(pattern, self.filename_prefix, name, self.score_name, self.ext)

    def _open_channel(self) -> tuple[Channel, str]:
        channel = channel_of(self._group)
        if self.save_on_rank >= channel.size:
            raise ValueError(f"save_on_rank must be from 0 to {channel.size - 1}, got {self.save_on_rank}")
        return channel, f"Checkpoint({self._naming().series!r}, n_saved={self.n_saved})"

    def _fetch(self) -> Contents | None:
        all_series = [
            (series, self._naming(series)) for series in dict.fromkeys([self._series, self._endings])
        ]
        self._saved_at = self._waiting = None
        return fetch_newest(all_series, resolve(self._group), self._open_channel()[1])

    def _is_evaluator(self, engine: Engine) -> bool:
        return engine is not self._trainer and (
            trainer_of(engine) is not None or engine.state.max_epochs == 1
        )

    def _if_trainer(self, engine: Engine) -> None:
        if not self._is_evaluator(engine):
            Checkpoint.__call__(self, engine)

    def _if_evaluator(self, engine: Engine) -> None:
        if self._is_evaluator(engine):
            Checkpoint.__call__(self, engine)

    def _progress(self) -> Progress | None:
        return self._trainer and tracker_of(self._trainer).progress(self._trainer)

    def _save_ending(self, engine: Engine) -> None:
        known = self._saved_at or (self._resumer.resumed_at if self._resumes else None)
        if (known is None or self._progress() != known) and (
            save := self._plan(engine, self._endings, self._usual_event)
        ):
            self._carry_out(engine, save)

    def _save_waiting(self, trainer: Engine) -> None:
        if (waiting := self._waiting) is not None:
            self._waiting = None
            self._carry_out(*waiting)

    def _plan(self, engine: Engine, series: Series, event: Any) -> Save | None:
        """Agrees on the step and the score. None if this state is not one to keep."""
        channel, tag = self._open_channel()
        trainer, naming = self._trainer or trainer_of(engine) or engine, self._naming(series)
        if self._trainer is not None and tracker_of(self._trainer).is_resuming:
            return None
        if (reason := stop_reason(trainer)) is not None and reason.handler == "TerminateOnNan":
            return None
        with channel.guard(tag):
            if not self.to_save:
                raise ValueError("There is nothing to save: to_save is empty")
            step = self._step(engine, trainer, event, series)
        step = channel.gather(tag, step)[self.save_on_rank]
        score = self._score.agree(engine, channel, tag) if self._score and series.mode else None
        if series.serial is None:
            series.take_over(naming, step, self._guards_earlier_runs, channel, tag)
        if score is not None and math.isnan(score):
            warnings.warn(f"{tag} does not save: the score is NaN", stacklevel=1)
            return None
        return Save(self.to_save, self._trainer, series, naming, step, score, self.include_self)

    def _step(self, engine: Engine, trainer: Engine, event: Any, series: Series) -> float | None:
        if self.global_step_transform is None or series is not self._series:
            return trainer.state.iteration if series.mode is None else None
        step = self.global_step_transform(engine, event)
        if not isinstance(step, Real):
            raise TypeError(f"global_step_transform must return a number, got {step!r}")
        return int(step) if isinstance(step, Integral) else float(step)

    def _carry_out(self, engine: Engine, save: Save) -> None:
        # The two series share one count, so that the newest file of either can be told.
        save.series.serial = max(self._series.serial or 0, self._endings.serial or 0)
        if not save.carry_out(*self._open_channel()):
            return
        self._saved_at = self._progress()
        _register_events(engine)
        # The handlers that follow may ask which event this is.
        event = engine.last_event_name
        engine.fire_event(CheckpointEvents.SAVED_CHECKPOINT)
        engine.last_event_name = event


def _register_events(engine: Engine) -> None:
    if not engine.has_registered_events(CheckpointEvents.SAVED_CHECKPOINT):
        engine.register_events(*CheckpointEvents)
