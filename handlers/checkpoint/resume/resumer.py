"""Puts a saved run back, and sees to it that a run is saved only where it can go on from.

The objects are loaded twice. First, so that the handlers of STARTED see the restored run. Then again
after those handlers, and after those of EPOCH_STARTED for an unfinished epoch. They all ran once before
the file was written, so whatever they reset or step on must be undone.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ignite.engine import Engine, Events
from ignite.handlers import FastaiLRFinder

from ....common.nested import spell
from ....common.urls import redacted
from ....distributed.discovery import GroupLike, channel_of
from ....distributed.exchange.channel import Channel
from ....distributed.exchange.long_work import long_work
from ...engine import internals
from ...engine.listeners import Resumption
from ...engine.phases import Phase, add_in_phase
from ...engine.progress import Progress
from ...engine.run import Run
from ...engine.stopping import StopReason, logger
from .. import payload
from ..events import ResumeEvents, fire_nested
from ..fitting import fitted_to
from ..stores.base import Contents
from .attached import attached_to, restore_attached
from .data import rewind_data
from .gradients import fitted_gradients, restore_gradients
from .hyperparameters import hyperparameters_now, warn_of_overruled
from .next_step import RepeatedStart
from .objects import SavedObjects
from .observer import Observer
from .own_states import with_own_states
from .param_groups import saved_order
from .rank_state import restore_rank_state
from .record import NO_RECORD, restore_results
from .rewind import complete_epoch, progress_from, progress_in, rewind_engine
from .stoppers import SavedStoppers

_TAG = "the resume of Checkpoint"


class _Saved(NamedTuple):
    """What is held between the first load and the last."""

    objects: SavedObjects
    stoppers: SavedStoppers
    user_state: Mapping[str, Any]


class Resumer:
    """At the start of each run, goes on from the checkpoint that ``fetch`` gives to every rank.

    Attributes:
        resumed_at: Where this run began, if not at the beginning.
    """

    def __init__(
        self,
        run: Run,
        objects: Callable[[], Mapping[str, Any]],
        fetch: Callable[[], tuple[Path | str, Contents] | None],
        group: GroupLike,
    ) -> None:
        if run.has_resumer:
            raise ValueError("Another Checkpoint already resumes this Engine. Pass resume=True to only one.")
        run.has_resumer = True
        self.resumed_at: Progress | None = None
        self._run, self._objects, self._fetch, self._group = run, objects, fetch, group
        self._saved: _Saved | None = None
        self._repeated_start = RepeatedStart(run.engine)
        self._record = NO_RECORD
        self._is_ending_step = False
        self._waiting_save: Callable[[], None] | None = None
        trainer, step_ends = run.engine, Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
        add_in_phase(trainer, Events.STARTED, self._load, Phase.RESTORE)
        add_in_phase(trainer, Events.STARTED, self._go_on, Phase.LAST)
        add_in_phase(trainer, Events.EPOCH_STARTED, self._load_again, Phase.MEASURE)
        add_in_phase(trainer, step_ends, self._step_is_ending, Phase.CLEAR)
        add_in_phase(trainer, step_ends, self._step_has_ended, Phase.SAVE)
        add_in_phase(trainer, Events.COMPLETED, self._lr_finder_has_ended, Phase.LAST)

    def when_resumable(self, asking: Engine, save: Callable[[], None]) -> None:
        """While the trainer validates, only some of its event's handlers have run, so the save waits."""
        trainer = self._run.engine
        if self._is_ending_step and asking is not trainer and not internals.has_raised(trainer):
            self._waiting_save = save
        else:
            save()

    def _step_is_ending(self, trainer: Engine) -> None:
        self._is_ending_step = True

    def _step_has_ended(self, trainer: Engine) -> None:
        save, self._waiting_save, self._is_ending_step = self._waiting_save, None, False
        if save is not None and not self._run.has_diverged:
            save()

    def _lr_finder_has_ended(self, trainer: Engine) -> None:
        self._run.is_resuming = False

    def _load(self, trainer: Engine) -> None:
        channel = channel_of(self._group)
        self.resumed_at, self._saved, self._waiting_save, self._is_ending_step = None, None, None, False
        if any(isinstance(each, FastaiLRFinder) for each in self._run.handlers):
            # Its trial is no part of the training. As during a resume, nothing is scored or saved.
            self._run.is_resuming = True
            return
        with long_work("resuming"), channel.guard(_TAG):
            if (fetched := self._fetch()) is None:
                return
            path, contents = fetched
            payload.reshard(self._objects())
            self._record = record = contents.record or NO_RECORD
            objects, pairs = self._objects(), self._own_pairs(contents, channel)
            if "gradients" in record:
                self._record = record = {
                    **record,
                    "gradients": fitted_gradients(objects, record["gradients"]),
                }
            saved = next(state for each, state in pairs.values() if each is trainer)
            others = {place: pair for place, pair in pairs.items() if pair[0] is not trainer}
            self._saved = _Saved(
                SavedObjects(others, objects, record, Observer.of(self._run, objects).script),
                SavedStoppers(self._run, objects, record),
                copy.deepcopy({key: saved[key] for key in trainer.state_dict_user_keys if key in saved}),
            )
            progress = progress_from(record["progress"]) if record["progress"] else progress_in(saved)
            self.resumed_at = rewind_engine(trainer, saved, progress)
            self._saved.objects.load(is_last=False)
            self._run.is_resuming = True
            self._run.resumed = Resumption(path, self.resumed_at.epoch, self.resumed_at.iteration)
        channel.gather(_TAG)
        if channel.rank == 0:
            message = "Checkpoint resumes from %s, at epoch %d, iteration %d"
            logger.info(message, redacted(path), progress.epoch, progress.iteration)

    def _own_pairs(self, contents: Contents, channel: Channel) -> dict[str, tuple[Any, Any]]:
        """Each object and this rank's state of it, or part of that, by place."""
        objects, record = self._objects(), self._record
        places = (spell(place) for place, _ in payload.objects_in(objects))
        pairs = dict(zip(places, payload.pair_up(objects, contents.payload), strict=True))
        if (own := record.get("own_states")) is not None:
            pairs = with_own_states(pairs, own, len(record["ranks"]), channel, _TAG)
        orders, among_sharded = saved_order(objects, record.get("groups", {})), payload.any_sharded(objects)
        return {
            place: (each, fitted_to(each, state, among_sharded, orders.get(place)))
            for place, (each, state) in pairs.items()
        }

    def _go_on(self, trainer: Engine) -> None:
        """After STARTED. Handles each case in which the engine would not start the saved epoch itself."""
        if (progress := self.resumed_at) is None or self._saved is None:
            return
        state = trainer.state
        # The causes of other stops, such as a signal, ended with the process.
        if (
            progress.stop is not None
            and progress.stop[0] == "EarlyStopping"
            and self._saved.stoppers.still_stop()
        ):
            state.epoch = progress.epoch
            self._run.stop(StopReason(*progress.stop), channel_of(self._group).rank, logging.INFO)

        if progress.steps is None or trainer.should_terminate:
            self._load_again(trainer)
        elif how := self._record.get("next_step", {}).get("ends_epoch"):
            state.epoch = progress.epoch
            trainer.fire_event(Events.EPOCH_STARTED)
            _terminate_epoch(trainer, progress.steps, skips_completed=how is not True)
        elif progress.steps == state.epoch_length:
            # The engine cannot run an epoch of no steps.
            state.epoch = progress.epoch
            trainer.fire_event(Events.EPOCH_STARTED)
            complete_epoch(trainer)
        elif internals.is_done(trainer):
            state.epoch = progress.epoch
            self._load_again(trainer)

    def _load_again(self, trainer: Engine) -> None:
        if (saved := self._saved) is None or self.resumed_at is None:
            return
        channel, objects, record = channel_of(self._group), self._objects(), self._record
        with long_work("resuming"), channel.guard(_TAG):
            payload.reshard(objects)
            saved.objects.follow(objects)
            saved.objects.load(is_last=True)
            saved.stoppers.load()
            vars(trainer.state).update(saved.user_state)
            attached = attached_to(self._run, objects, stoppers=())
            restore_attached(attached, record["companions"])
            if results := record["results"]:
                restore_results(self._run, results[channel.rank % len(results)])
            rewind_data(self._run, self.resumed_at, record, objects, channel.backend)
            restore_rank_state(self._objects(), self._record["ranks"], channel.backend)
            if "gradients" in record:
                restore_gradients({**attached, **objects}, record["gradients"], len(record["ranks"]), channel)
            self._repeated_start.expect(record.get("next_step", {}), objects, channel.backend)
        self._saved, self._record = None, NO_RECORD
        self._run.finish_resuming(self.resumed_at)
        channel.gather(_TAG)
        self._fire_resumed(trainer, saved.objects.renumbered(record.get("hyperparameters", {})))

    def _fire_resumed(self, trainer: Engine, saved_start: Mapping[str, str]) -> None:
        objects = self._objects()
        restored = hyperparameters_now(objects)
        fire_nested(trainer, ResumeEvents.RESUMED)
        warn_of_overruled(objects, Observer.of(self._run, objects).script, saved_start, restored)


def _terminate_epoch(trainer: Engine, steps: int, skips_completed: bool) -> None:
    """As the engine does after ``terminate_epoch``, which was called at the step of the file."""
    internals.fire_epoch_terminated(trainer, steps)
    data = trainer.state.dataloader
    internals.set_batches(trainer, None if data is None else iter(data))
    internals.set_steps_already_done(trainer, 0)
    if not skips_completed:
        complete_epoch(trainer)
