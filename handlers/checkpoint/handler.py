"""`Checkpoint`: its arguments, and whether this moment is saved and as what, alike on all ranks."""

import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ignite.base import Serializable
from ignite.engine import Engine, Events, State
from ignite.handlers.checkpoint import CheckpointEvents

from ...common.arguments import check_callable, check_choice, check_int
from ...distributed.discovery import GroupLike, channel_of, running_backend
from ..engine import internals
from ..engine.lockstep import gather_at_event
from ..engine.phases import Phase, add_in_phase, keep_in_order
from ..engine.run import ChecksBeforeTraining, Run
from ..engine.scores import Scorer, ScoreSource, check_score_source, metric_named
from . import loading, payload
from .agreement import describe, keys_of, warn_if_keys_differ
from .background import Background, PendingSave, pending_before
from .events import ResumeEvents, best_file_reporter, fire_nested, register_events
from .naming import Naming, default_pattern
from .resume.observer import Observer
from .resume.resumer import Resumer
from .retention import Item, Retention, items_from, state_of
from .saving import Saving
from .series import Kept, Series, load_newest
from .snapshot import SaveRequest
from .stores import store_for
from .stores.base import Contents, Store


class Checkpoint(Serializable, ChecksBeforeTraining):
    """Saves objects, keeps the newest or the best files, and resumes a run from them.

    Build and attach it on every rank. One rank writes, and if the write fails, all ranks raise. When a call
    returns, the file exists, unless ``background`` is set. As in ignite, the arguments up to
    ``save_on_rank`` are also attributes, and a change to one takes effect at the next save.

    Example:
        >>> import tempfile, torch
        >>> trainer, model = Engine(lambda engine, batch: None), torch.nn.Linear(1, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoint = Checkpoint({"trainer": trainer, "model": model}, folder, n_saved=2)
        ...     checkpoint.attach(trainer)
        ...     _ = trainer.run(range(10), max_epochs=3)
        ...     sorted(os.listdir(folder))
        ['checkpoint_20.pt', 'checkpoint_30.pt']

    Args:
        to_save: Objects that have a ``state_dict``, by name. Lists and dicts of them may be nested.
        save_handler: A folder, an fsspec URL, a `DiskSaver`, or a callable that takes
            ``(checkpoint, filename)`` or ``(checkpoint, filename, metadata)``.
        filename_prefix: The start of each file name.
        score_function: A metric's name, or a function of the engine that returns a number. With a score
            the best files are kept, and without one the newest.
        score_name: The score's name in file names. Given alone, it also names the metric to score by.
        n_saved: How many files to keep. None keeps all, and no later run removes those.
        global_step_transform: A function ``(engine, event) -> step``, for the file names. By default the
            step is the trainer's iteration, or is left out if there is a score.
        filename_pattern: A format string that may use ``filename_prefix``, ``name``, ``global_step``,
            ``score_name``, ``score`` and ``ext``. The default gives
            ``[prefix_]name[_step][_[score_name=]score].pt``. The name is the key in ``to_save`` if there
            is only one, and otherwise "checkpoint".
        include_self: Also store the list of kept files in each file, under the key "checkpointer". With a
            folder this is not needed, since the files in it are found after a restart.
        greater_or_equal: Let a score that ties with the worst kept one replace that file.
        save_on_rank: The rank that writes, unless a `DiskSaver` names it. The other ranks need no access
            to the folder, unless the checkpoint is sharded.
        mode: "max" if a higher score is better, or "min". The file name shows the score unchanged.
        resume: Whenever the trainer in ``to_save`` starts, continue from the newest intact file. The run
            is then also saved when it stops or finishes.
        sharded: True makes each checkpoint a folder in which every rank writes its own part. False gathers
            the state on one rank, into one ordinary file. By default it is a folder if the state holds
            DTensors, as it does under ``fully_shard``.
        background: Copy the state, and write it in a thread while the run continues. See `wait`.
        group: The ranks that take part. The default is `world`. With ``local()``, one rank saves alone.

    Attributes:
        SAVED_CHECKPOINT: An event that fires on every rank once a new file exists. `attach` registers it
            with the engine.
        RESUMED: An event that fires on the trainer, on every rank, once a resume has restored everything.
            A `Checkpoint` that has the trainer in ``to_save`` registers it.
    """

    SAVED_CHECKPOINT = CheckpointEvents.SAVED_CHECKPOINT
    RESUMED = ResumeEvents.RESUMED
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
        sharded: bool | None = None,
        background: bool = False,
        group: GroupLike = None,
    ) -> None:
        check_choice("mode", mode, ("max", "min"))
        check_choice("sharded", sharded, (None, True, False))
        check_choice("background", background, (True, False))
        check_int("save_on_rank", save_on_rank, minimum=0)
        if global_step_transform is not None:
            check_callable("global_step_transform", global_step_transform)
        if score_function is None and score_name is not None:
            score_function = partial(metric_named, score_name)
        if score_function is None and mode == "min":
            raise ValueError("mode='min' needs a score: pass score_function or score_name")
        if score_name is None and isinstance(score_function, str):
            score_name = score_function
        self._group, self._scorer = group, Scorer()
        self._sharded = None if sharded is None else bool(sharded)
        self._background = Background() if background else None
        self._kept, self._kept_final = Kept(), Kept()
        self._resumer: Resumer | None = None
        self._regular_event: Any = Events.ITERATION_COMPLETED
        self._saved_at: Any = None
        self._has_warned_of_keys = False
        self._n_saved: int | None = 1
        self._score_function: ScoreSource | None = None
        self.n_saved, self.score_function, self.score_name = n_saved, score_function, score_name
        self.filename_prefix, self.filename_pattern, self.ext = filename_prefix, filename_pattern, "pt"
        self.global_step_transform, self.include_self = global_step_transform, include_self
        self.greater_or_equal, self.save_on_rank, self._mode = greater_or_equal, save_on_rank, mode
        self.save_handler, self.to_save = save_handler, to_save
        self._store.locate(self._naming().filename(0, 0))
        if resume:
            self._start_resuming()
        else:
            self._warn_if_unwritable()

    def attach(self, engine: Engine, *, event: Any = None) -> None:
        """Saves after each run of an evaluator, or after each epoch of a trainer.

        Args:
            engine: The trainer or the evaluator.
            event: Save at this event instead, such as ``Events.ITERATION_COMPLETED(every=1000)``.
                ``engine.add_event_handler(event, checkpoint)`` works too.
        """
        run = Run.of(engine)
        register_events(engine)
        self._check_not_empty()
        run.check_handlers_before_training()
        self._wants_check = True
        if self._background is not None:
            self._background.follow(engine)
        if event is None:
            run.add_after_each_result(self, Phase.SAVE)
        else:
            engine.add_event_handler(event, self)
            keep_in_order(engine)
            run.mark_decided_at(event)
        counted = (each for each in State.event_to_attr if each == (event or Events.EPOCH_COMPLETED))
        self._regular_event = next(counted, self._regular_event)

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        """Saves now, unless the score is not among the best. Every rank must call it."""
        keep_in_order(engine)
        Run.of(engine).mark_decided_at(engine.last_event_name)
        if (event := engine.last_event_name) is Events.TERMINATE:
            self._save_final(engine)
            return
        self.wait()
        if event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
            self._regular_event = event
        if (save := self._plan(engine, series := self._series(), event)) is None:
            return
        if self._resumer is None:
            self._save(engine, series, save)
        else:
            self._resumer.when_resumable(engine, partial(self._save, engine, series, save))

    def wait(self) -> None:
        """Waits until the background save in progress, if any, is written. Every rank must call it.

        If that save failed, all ranks raise. The next save, a stop and the end of the run call it for you.
        """
        if self._background is not None:
            self._background.wait()

    def _save_final(self, engine: Engine) -> None:
        """Saves a run that stops or finishes. Steps count as at the regular event, so a step has one name."""
        self.wait()
        moment, resumed_at = self._moment(), self._resumer and self._resumer.resumed_at
        is_saved = moment is not None and (moment == self._saved_at or moment[1] == resumed_at)
        if not is_saved and (save := self._plan(engine, series := self._final_series(), self._regular_event)):
            self._save(engine, series, save)

    def _plan(self, engine: Engine, series: Series, event: Any) -> SaveRequest | None:
        """Agrees on the step and the score. None if this state is not one to keep."""
        channel, tag, is_regular = series.channel, series.tag, series.kept is self._kept
        trainer = self._trainer or Run.of(engine).trainer or Run.of(engine)
        if trainer.is_resuming or trainer.has_diverged:
            return None
        source, step = self.score_function if is_regular else None, None
        with channel.guard(tag):
            self._check_not_empty()
            if is_regular and self.global_step_transform is not None:
                step = _as_step(self.global_step_transform(engine, event))
            elif source is None:
                step = trainer.engine.state.iteration
                if self._trainer is None:
                    Run.of(engine).warn_if_in_doubt(
                        "Checkpoint", 'If it trains, put it in to_save as "trainer".'
                    )
        reports = gather_at_event(trainer.engine, channel, tag, (step, keys_of(self.to_save)))
        step = reports[series.writer][0]
        self._compare_keys([keys for _, keys in reports])
        score = None if source is None else self._scorer.agree(source, engine, channel, tag)
        if series.kept.serial is None:
            series.take_over(step, refuses_later=self._is_given_as_path and is_regular)
        if score is not None and math.isnan(score):
            warnings.warn(f"{tag} does not save: the score is NaN", stacklevel=1)
            return None
        return SaveRequest(
            self.to_save, self._trainer, step, score, self.include_self, trainer.job, self._sharded
        )

    def _check_before_training(self) -> None:
        is_sharded = payload.any_sharded(self.to_save) if self._sharded is None else self._sharded
        (series := self._series()).check_writable(is_sharded)
        self._compare_keys(series.channel.gather(f"the start of {series.tag}", keys_of(self.to_save)))

    def _warn_if_unwritable(self) -> None:
        """For one that ``add_event_handler`` attaches, which may never hear that a run starts."""
        backend = running_backend()
        try:
            if self._group is None and (backend is None or backend.rank == self.save_on_rank):
                self._store.check_writable(self._naming())
        except OSError as error:
            warnings.warn(f"{error.strerror} To load alone, use Checkpoint.load_objects.", stacklevel=3)

    def _compare_keys(self, by_rank: list[list[str]]) -> None:
        if not self._has_warned_of_keys:
            self._has_warned_of_keys = warn_if_keys_differ(by_rank, self.save_on_rank, bool(self._resumer))

    def _save(self, engine: Engine, series: Series, save: SaveRequest) -> None:
        # The state of a Checkpoint in to_save must have its latest file.
        for each in (self, *(each for _, each in payload.objects_in(save.objects))):
            if isinstance(each, Checkpoint):
                each.wait()
        if not series.retention.admits(series.kept.items, series.item(save.step, save.score)):
            return
        # The two series share one count, so that the newest file of either can be told.
        serial = max(self._kept.serial or 0, self._kept_final.serial or 0) + 1
        moment = self._moment()
        background = self._background if self._background and self._background.has_time(engine) else None
        earlier = []
        if self._resumer is not None and self._trainer is not None:
            earlier = pending_before(series, self._trainer, in_background=background is not None)
        saving = Saving(series, save, serial, background and background.buffers, [e.saving for e in earlier])
        report_best = None
        if save.score is not None and saving.will_be_last:
            report_best = best_file_reporter(
                engine, self.score_name, save.score, lambda: self.last_checkpoint
            )
        saved = partial(self._saved, engine, moment, report_best)
        if background is not None:
            background.start(PendingSave(saving, saved, earlier), engine)
        elif saving.finish():
            saved()

    def _saved(self, engine: Engine, moment: Any, report_best: Callable[[], None] | None) -> None:
        self._saved_at = moment
        if report_best is not None:
            report_best()
        fire_nested(engine, CheckpointEvents.SAVED_CHECKPOINT)

    @property
    def to_save(self) -> Mapping[str, Any]:
        """The objects to save. With ``resume=True``, a new dict must have the same trainer."""
        return self._to_save

    @to_save.setter
    def to_save(self, objects: Mapping[str, Any]) -> None:
        payload.check_objects("to_save", objects, "state_dict")
        if self.include_self and payload.SELF_KEY in objects:
            raise ValueError(f"With include_self, to_save cannot have the key {payload.SELF_KEY!r}")
        trainer = payload.find_trainer(objects)
        if self._resumer is not None:
            payload.check_objects("to_save", objects, "load_state_dict")
            if self._trainer is None or trainer is not self._trainer.engine:
                raise ValueError("With resume=True, to_save must keep the trainer that it had")
        self._to_save, self._trainer = objects, None if trainer is None else Run.of(trainer)
        if self._trainer is not None:
            if objects.get("trainer") is trainer:
                self._trainer.mark_trainer()
            self._trainer.mark_saved()
            self._trainer.track_progress()
            self._trainer.check_handlers_before_training()
            self._wants_check = True
            Observer.of(self._trainer, objects)
            register_events(self._trainer.engine)
            if self._background is not None:
                self._background.follow(self._trainer.engine)

    @property
    def save_handler(self) -> Any:
        """What stores the files. A folder or a URL that you pass becomes a `DiskSaver`.

        If you assign a new one, the files saved so far stay where they are, and no longer count.
        """
        return self._store.save_handler

    @save_handler.setter
    def save_handler(self, save_handler: Any) -> None:
        store = store_for(save_handler, self.save_on_rank)
        if self._resumer is not None:
            _check_can_resume(store)
        self._store, self._is_given_as_path = store, isinstance(save_handler, str | os.PathLike)
        self.save_on_rank = self.save_on_rank if store.writer is None else store.writer
        self._kept, self._kept_final, self._saved_at = Kept(), Kept(), None

    @property
    def n_saved(self) -> int | None:
        """How many files are kept. Those that were saved while it was None are never removed."""
        return self._n_saved

    @n_saved.setter
    def n_saved(self, n_saved: int | None) -> None:
        n_saved = None if n_saved is None else check_int("n_saved", n_saved, minimum=1)
        if self._n_saved is None:
            self._kept.permanent |= {item.filename for item in self._kept.items}
        self._n_saved = n_saved

    @property
    def score_function(self) -> ScoreSource | None:
        """The metric's name or the function that ranks the files, or None if the newest are kept."""
        return self._score_function

    @score_function.setter
    def score_function(self, source: ScoreSource | None) -> None:
        source = None if source is None else check_score_source(source)
        if (source is None) != (self._score_function is None):
            # Steps and scores cannot be ranked together.
            self._kept = Kept()
        self._score_function = source

    @property
    def last_checkpoint(self) -> Path | str | None:
        """The path of the newest file, or of the best if there is a score. None if there is no file yet.

        It is a string for a URL or a save handler of your own. All ranks get the same file: a rank that was
        given another folder than the writing rank gets that rank's path, if it can see it. Reading it warns
        while a background save that will change it is in progress.
        """
        kept = self._kept if self._kept.items else self._kept_final
        if self._background and (pending := self._background.pending) and pending.saving.will_be_last:
            warnings.warn(
                "last_checkpoint is about to change, and its file may be gone already, since a background "
                "save is in flight. Call wait() on every rank first, or read it at SAVED_CHECKPOINT.",
                stacklevel=2,
            )
        if not kept.items:
            return None
        own = self._store.locate(filename := kept.items[-1].filename)
        # Ranks may have been given different folders, such as one that is named by the time.
        if kept.writers_folder and os.path.exists(written := kept.writers_folder / filename):
            return own if written == Path(own).absolute() else written
        return own

    def reload_objects(
        self,
        to_load: Mapping[str, Any],
        load_kwargs: Mapping[str, Any] | None = None,
        **filename_components: Any,
    ) -> None:
        """Loads objects, as `load_objects` does, from the file whose name has the given parts.

        Args:
            to_load: The objects to load into, by name.
            load_kwargs: Passed to the models' ``load_state_dict``, such as ``{"strict": False}``.
            **filename_components: The file's ``name``, ``global_step`` and ``score``, as far as its name
                has them.
        """
        if not self._store.can_resume:
            raise AttributeError(f"reload_objects needs a folder or a DiskSaver, got {self.save_handler!r}")
        step, score = filename_components.get("global_step"), filename_components.get("score")
        naming = self._naming(with_step=step is not None)
        naming = replace(naming, name=filename_components.get("name", naming.name))
        path = self._store.locate(naming.filename(step, score))
        self.load_objects(to_load, path, **(load_kwargs or {}))

    def reset(self) -> None:
        """Forgets the files saved so far. They stay where they are, and this handler never removes them."""
        for kept in (self._kept, self._kept_final):
            kept.items, kept.ignores_store = [], True

    def state_dict(self) -> "OrderedDict[str, Any]":
        """Returns the list of kept files, in a form that ignite's Checkpoint can load too."""
        return OrderedDict(state_of(self._kept.items))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a list of kept files, from this class's `state_dict` or from that of ignite's Checkpoint.

        The listed files then count as this handler's own, so it may remove them.
        """
        self._kept.items = items_from(state_dict)

    def _start_resuming(self) -> None:
        if self._trainer is None:
            raise ValueError(
                "resume=True needs the trainer in to_save. Of several Engines, call it 'trainer'."
            )
        _check_can_resume(self._store)
        payload.check_objects("to_save", self.to_save, "load_state_dict")
        self._trainer.mark_trainer()
        self._resumer = Resumer(
            self._trainer, lambda: self.to_save, partial(self._fetch, self._trainer), self._group
        )
        add_in_phase(self._trainer.engine, Events.TERMINATE | Events.COMPLETED, self._save_final, Phase.SAVE)
        internals.around_each_run(self._trainer.engine, lambda: self._series().claimed())

    def _fetch(self, trainer: Run) -> tuple[Path | str, Contents] | None:
        """The checkpoint to resume from, if there is one."""
        self.wait()
        # A run that has ended never validates again, yet its best files must be known.
        for other in (each for run in (trainer, *trainer.evaluators) for each in run.handlers):
            is_ranked = isinstance(other, Checkpoint) and other.score_function is not None
            if is_ranked and other is not self and other._kept.serial is None:
                other._series().take_over(None, refuses_later=False)
        both = [self._series()] if self.score_function is None else [self._series(), self._final_series()]
        return load_newest(both)

    def _series(self) -> Series:
        """The files of the regular saves, by the attributes as they are now."""
        channel, naming = channel_of(self._group), self._naming()
        if not 0 <= self.save_on_rank < channel.size:
            raise ValueError(f"save_on_rank must be from 0 to {channel.size - 1}, got {self.save_on_rank}")
        mode = None if self.score_function is None else self._mode
        retention = Retention(self.n_saved, mode, self.greater_or_equal)
        has_record = self._trainer is not None and self._store.can_resume
        options = {
            "resume": self._resumer and True,
            "sharded": self._sharded,
            "background": self._background and True,
        }
        tag = describe(naming, retention, self.save_on_rank, has_record, options)
        return Series(self._kept, self._store, naming, retention, channel, self.save_on_rank, tag)

    def _final_series(self) -> Series:
        """For a run that stops or finishes. That save has no score, so it is kept apart from ranked files."""
        series = self._series()
        if self.score_function is None:
            return series
        naming = series.naming.for_final_files()
        return replace(series, kept=self._kept_final, naming=naming, retention=Retention(1, None))

    def _naming(self, with_step: bool | None = None) -> Naming:
        has_score = self.score_function is not None
        if with_step is None:
            with_step = self.global_step_transform is not None or not has_score
        pattern = self.filename_pattern or default_pattern(
            bool(self.filename_prefix), has_score, has_score and self.score_name is not None, with_step
        )
        return Naming(pattern, self.filename_prefix, payload.name_of(self.to_save), self.score_name, self.ext)

    def _moment(self) -> tuple[int, Any] | None:
        """Which run of the trainer this is, and how far it has got."""
        trainer = self._trainer
        return trainer and trainer.progress and (trainer.starts, trainer.progress)

    def _check_not_empty(self) -> None:
        if not self.to_save:
            raise ValueError("There is nothing to save: to_save is empty")


def _check_can_resume(store: Store) -> None:
    if not store.can_resume:
        raise TypeError(f"resume=True needs a folder or a DiskSaver, got {store.save_handler!r}")


def _as_step(step: Any) -> float:
    if not isinstance(step, Real):
        raise TypeError(f"global_step_transform must return a number, got {step!r}")
    return int(step) if isinstance(step, Integral) else float(step)
