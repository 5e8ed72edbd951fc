"""Saves what a run needs to go on exactly, and puts it back.

The objects are loaded twice. First, so that the handlers of STARTED see the restored run. Then again
after those handlers, and after those of EPOCH_STARTED for an unfinished epoch. They all ran once before
the file was written, so whatever they reset or step on must be undone.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from ....distributed.discovery import GroupLike, channel_of
from ....distributed.exchange.channel import Channel
from ...engine.phases import Phase, add_in_phase
from ...engine.progress import Progress, tracker_of
from ...engine.run import resuming
from ...engine.stopping import StopReason, clear_reason_at_start, logger, stop
from .. import payload
from .companions import collect_companions, restore_companions
from .rank_state import gather_rank_states, restore_rank_state
from .results import collect_results, restore_results
from .rewind import complete_epoch, progress_in, rewind_data, rewind_engine

_TAG = "the resume of Checkpoint"


@dataclass(frozen=True)
class Contents:
    path: Path
    payload: Any
    run: Mapping[str, Any] | None


def find_trainer(objects: Mapping[str, Any]) -> Engine | None:
    """The only Engine among the objects, or else the one called "trainer"."""
    engines = {place: each for place, each in payload.leaves(objects) if isinstance(each, Engine)}
    return next(iter(engines.values())) if len(engines) == 1 else engines.get(("trainer",))


def capture_run(
    trainer: Engine, objects: Mapping[str, Any], channel: Channel, writer: int, tag: str
) -> dict[str, Any]:
    """Every rank calls it."""
    progress = tracker_of(trainer).progress(trainer)
    return {
        "progress": progress and asdict(progress),
        "companions": collect_companions(trainer, objects, channel, tag),
        "results": channel.gather(tag, collect_results(trainer)),
        "ranks": gather_rank_states(objects, channel, writer, tag),
    }


class Resumer:
    """At the start of each run, goes on from the file that ``fetch`` gives to every rank.

    Attributes:
        resumed_at: Where this run began, if not at the beginning.
    """

    def __init__(
        self,
        trainer: Engine,
        objects: Mapping[str, Any],
        fetch: Callable[[], Contents | None],
        group: GroupLike,
    ) -> None:
        self._tracker = tracker_of(trainer)
        if self._tracker.has_resumer:
            raise ValueError("Another Checkpoint already resumes this Engine. Pass resume=True to only one.")
        self._tracker.has_resumer = True
        self._objects, self._fetch, self._group = objects, fetch, group
        self._states: list[tuple[Any, Any]] = []
        self._user_state: dict[str, Any] = {}
        self._run: Mapping[str, Any] = {}
        self.resumed_at: Progress | None = None
        clear_reason_at_start(trainer)
        add_in_phase(trainer, Events.STARTED, self._load, Phase.RESTORE)
        add_in_phase(trainer, Events.STARTED, self._go_on, Phase.LAST)
        add_in_phase(trainer, Events.EPOCH_STARTED, self._settle, Phase.MEASURE)

    def _load(self, trainer: Engine) -> None:
        channel = channel_of(self._group)
        self.resumed_at = None
        with channel.guard(_TAG):
            if (contents := self._fetch()) is None:
                return
            pairs = payload.pair_up(self._objects, contents.payload)
            saved = next(state for each, state in pairs if each is trainer)
            self._states = [(each, state) for each, state in pairs if each is not trainer]
            self._user_state = {key: saved[key] for key in trainer.state_dict_user_keys if key in saved}
            self._run = contents.run or {"progress": None, "companions": {}, "results": [], "ranks": []}
            progress = Progress(**self._run["progress"]) if self._run["progress"] else progress_in(saved)
            self.resumed_at = rewind_engine(trainer, saved, progress)
            self._load_objects()
            resuming.add(trainer)
        channel.gather(_TAG)
        if channel.rank == 0:
            message = "Checkpoint resumes from %s, at epoch %d, iteration %d"
            logger.info(message, contents.path, progress.epoch, progress.iteration)

    def _go_on(self, trainer: Engine) -> None:
        if (progress := self.resumed_at) is None:
            return
        state = trainer.state
        # The causes of other stops, such as a signal, ended with the process.
        if progress.stop is not None and progress.stop[0] == "EarlyStopping":
            state.epoch = progress.epoch
            stop(trainer, StopReason(*progress.stop), channel_of(self._group).rank, logging.INFO)

        if progress.steps is None or trainer.should_terminate:
            self._settle(trainer)
        elif progress.steps == state.epoch_length:
            # The engine cannot run an epoch of no steps.
            state.epoch = progress.epoch
            trainer.fire_event(Events.EPOCH_STARTED)
            complete_epoch(trainer)
        elif trainer._is_done(state):
            state.epoch = progress.epoch
            self._settle(trainer)

    def _settle(self, trainer: Engine) -> None:
        if trainer not in resuming or self.resumed_at is None:
            return
        channel = channel_of(self._group)
        with channel.guard(_TAG):
            self._load_objects()
            vars(trainer.state).update(self._user_state)
            restore_companions(trainer, self._objects, self._run["companions"])
            if results := self._run["results"]:
                restore_results(trainer, results[channel.rank % len(results)])
            is_saved = any(each is trainer.state.dataloader for each, _ in self._states)
            rewind_data(trainer, self.resumed_at, knows_its_place=is_saved)
            restore_rank_state(self._objects, self._run["ranks"], channel.backend)
        self._states, self._run = [], {}
        self._tracker.latest = self.resumed_at
        resuming.discard(trainer)
        channel.gather(_TAG)

    def _load_objects(self) -> None:
        for each, state in self._states:
            payload.load(each, state)
