"""`Checkpoint` as users see it: ignite's arguments and methods, and `attach`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.handlers.checkpoint import CheckpointEvents

from ...common.arguments import check_callable, check_choice, check_int
from ...distributed.discovery import GroupLike
from ..engine.phases import Phase, add_in_phase, keep_in_order
from ..engine.run import check_engine, run_by
from ..engine.scores import Score, ScoreSource
from . import loading, payload
from .keeper import Keeper, register_events
from .naming import Naming, default_pattern
from .retention import Item, items_from, state_of
from .series import Series
from .stores.disk import DiskSaver, as_saver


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
        check_int("save_on_rank", save_on_rank, minimum=0)
        if global_step_transform is not None:
            check_callable("global_step_transform", global_step_transform)
        source = score_name if score_function is None else score_function
        score = None if source is None else Score(source)
        if score is None and mode == "min":
            raise ValueError("mode='min' needs a score: pass score_function or score_name")
        self.n_saved = None if n_saved is None else check_int("n_saved", n_saved, minimum=1)
        self.score_name = source if score_name is None and isinstance(source, str) else score_name
        self.filename_prefix, self.filename_pattern, self.ext = filename_prefix, filename_pattern, "pt"
        self.save_handler = saver = as_saver(save_handler, save_on_rank)
        self.save_on_rank = saver.save_on_rank if isinstance(saver, DiskSaver) else save_on_rank

        series = Series(saver, self.save_on_rank, self.n_saved, mode if score else None, greater_or_equal)
        is_bare_folder = isinstance(save_handler, str | os.PathLike)
        self._keeper = Keeper(
            series, self._naming, score, global_step_transform, include_self, is_bare_folder, group
        )
        self.to_save = to_save
        filename = self._naming().filename(0, 0)
        if isinstance(saver, DiskSaver):
            saver._path(filename)
        if resume:
            self._hook_trainer()

    def attach(self, engine: Engine, *, event: Any = None) -> None:
        """Saves after each run of an evaluator, or each epoch of a trainer, unless ``event`` says when."""
        register_events(check_engine("engine", engine))
        if not self.to_save:
            raise ValueError("There is nothing to save: to_save is empty")
        if event is None:
            add_in_phase(engine, Events.EPOCH_COMPLETED, self._if_trainer, Phase.SAVE)
            add_in_phase(engine, Events.COMPLETED, self._if_evaluator, Phase.SAVE)
        else:
            engine.add_event_handler(event, self)
            keep_in_order(engine)
        counted = (each for each in State.event_to_attr if each == (event or Events.EPOCH_COMPLETED))
        self._keeper.usual_event = next(counted, self._keeper.usual_event)

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        self._keeper.save(engine)

    @property
    def to_save(self) -> Mapping[str, Any]:
        return self._keeper.objects

    @to_save.setter
    def to_save(self, objects: Mapping[str, Any]) -> None:
        payload.check_objects("to_save", objects, "state_dict")
        payload.refuse_sharded(objects)
        if self._keeper.include_self and payload.SELF_KEY in objects:
            raise ValueError(f"With include_self, to_save cannot have the key {payload.SELF_KEY!r}")
        self._keeper.take(objects)

    @property
    def last_checkpoint(self) -> Path | str | None:
        """The newest file, or the best if there is a score. It is the same on all ranks."""
        if not (items := self._keeper.series.retention.items or self._keeper.endings.retention.items):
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
        self._keeper.series.forget()
        self._keeper.endings.forget()

    def state_dict(self) -> dict[str, Any]:
        return state_of(self._keeper.series.retention.items)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the state of ignite's Checkpoint too. The files that it lists become this one's."""
        self._keeper.series.retention.items = items_from(state_dict)

    def _hook_trainer(self) -> None:
        if self._keeper.trainer is None:
            raise ValueError(
                "resume=True needs the trainer in to_save. Of several Engines, call it 'trainer'."
            )
        if not isinstance(self.save_handler, DiskSaver):
            raise TypeError(f"resume=True needs a folder or a DiskSaver, got {self.save_handler!r}")
        payload.check_objects("to_save", self.to_save, "load_state_dict")
        self._keeper.resume(self._keeper.trainer)

    def _naming(self, with_step: bool | None = None) -> Naming:
        has_score = self._keeper.score is not None
        if with_step is None:
            with_step = self._keeper.step_transform is not None or not has_score
        pattern = self.filename_pattern or default_pattern(
            bool(self.filename_prefix), has_score, self.score_name is not None, with_step
        )
        return Naming(pattern, self.filename_prefix, payload.name_of(self.to_save), self.score_name, self.ext)

    def _is_evaluator(self, engine: Engine) -> bool:
        runs_once = run_by(engine) is not None or engine.state.max_epochs == 1
        return runs_once and engine is not self._keeper.trainer

    def _if_trainer(self, engine: Engine) -> None:
        if not self._is_evaluator(engine):
            self(engine)

    def _if_evaluator(self, engine: Engine) -> None:
        if self._is_evaluator(engine):
            self(engine)
