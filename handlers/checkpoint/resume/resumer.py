"""Puts a saved run back, and sees to it that a run is saved only where it can go on from.

The objects are loaded twice. First, so that the handlers of STARTED see the restored run. Then again
after those handlers, and after those of EPOCH_STARTED for an unfinished epoch. They all ran once before
the file was written, so whatever they reset or step on must be undone.
"""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from ....distributed.discovery import GroupLike, channel_of
from ...engine import internals
from ...engine.phases import Phase, add_in_phase
from ...engine.progress import Progress
from ...engine.run import Run
from ...engine.stopping import StopReason, logger
from .. import payload
from ..stores.base import Contents
from .data import rewind_data
from .rank_state import restore_rank_state
from .record import NO_RECORD, restore_companions, restore_results
from .rewind import complete_epoch, progress_from, progress_in, rewind_engine

_TAG = "the resume of Checkpoint"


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
        self._states: list[tuple[Any, Any]] = []
        self._user_state: dict[str, Any] = {}
        self._record = NO_RECORD
        self._is_ending_step = False
        self._waiting_save: Callable[[], None] | None = None
        trainer, step_ends = run.engine, Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
        add_in_phase(trainer, Events.STARTED, self._load, Phase.RESTORE)
        add_in_phase(trainer, Events.STARTED, self._go_on, Phase.LAST)
        add_in_phase(trainer, Events.EPOCH_STARTED, self._settle, Phase.MEASURE)
        add_in_phase(trainer, step_ends, self._step_is_ending, Phase.CLEAR)
        add_in_phase(trainer, step_ends, self._step_has_ended, Phase.SAVE)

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

    def _load(self, trainer: Engine) -> None:
        channel = channel_of(self._group)
        self.resumed_at, self._waiting_save, self._is_ending_step = None, None, False
        with channel.guard(_TAG):
            if (fetched := self._fetch()) is None:
                return
            path, contents = fetched
            pairs = payload.pair_up(self._objects(), contents.payload)
            saved = next(state for each, state in pairs if each is trainer)
            self._states = [(each, state) for each, state in pairs if each is not trainer]
            self._user_state = {key: saved[key] for key in trainer.state_dict_user_keys if key in saved}
            self._record = record = contents.record or NO_RECORD
            progress = progress_from(record["progress"]) if record["progress"] else progress_in(saved)
            self.resumed_at = rewind_engine(trainer, saved, progress)
            self._load_objects()
            self._run.is_resuming = True
        channel.gather(_TAG)
        if channel.rank == 0:
            message = "Checkpoint resumes from %s, at epoch %d, iteration %d"
            logger.info(message, path, progress.epoch, progress.iteration)

    def _go_on(self, trainer: Engine) -> None:
        if (progress := self.resumed_at) is None:
            return
        state = trainer.state
        # The causes of other stops, such as a signal, ended with the process.
        if progress.stop is not None and progress.stop[0] == "EarlyStopping":
            state.epoch = progress.epoch
            self._run.stop(StopReason(*progress.stop), channel_of(self._group).rank, logging.INFO)

        if progress.steps is None or trainer.should_terminate:
            self._settle(trainer)
        elif progress.steps == state.epoch_length:
            # The engine cannot run an epoch of no steps.
            state.epoch = progress.epoch
            trainer.fire_event(Events.EPOCH_STARTED)
            complete_epoch(trainer)
        elif internals.is_done(trainer):
            state.epoch = progress.epoch
            self._settle(trainer)

    def _settle(self, trainer: Engine) -> None:
        if not self._run.is_resuming or self.resumed_at is None:
            return
        channel = channel_of(self._group)
        with channel.guard(_TAG):
            self._load_objects()
            vars(trainer.state).update(self._user_state)
            restore_companions(self._run, self._objects(), self._record["companions"])
            if results := self._record["results"]:
                restore_results(self._run, results[channel.rank % len(results)])
            rewind_data(self._run, self.resumed_at, self._record, self._objects(), channel.backend)
            restore_rank_state(self._objects(), self._record["ranks"], channel.backend)
        self._states, self._record = [], NO_RECORD
        self._run.finish_resuming(self.resumed_at)
        channel.gather(_TAG)

    def _load_objects(self) -> None:
        for each, state in self._states:
            payload.load(each, state)
