"""How far a trainer has got. Its own state cannot tell an epoch's last step from the epoch's end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ignite.engine import Engine, Events

from ...distributed.data.training import TrainLoader
from . import internals
from .data import DataPlace, DataTracker
from .phases import Phase, add_in_phase


@dataclass(frozen=True)
class Progress:
    """A point from which a run can go on.

    Attributes:
        epoch: The last epoch that started.
        iteration: The last step that was completed.
        steps: How many steps of ``epoch`` are done, or None once EPOCH_COMPLETED has fired or been skipped.
        stop: The fields of the `StopReason`, if there is one.
        data: This rank's place in the data. The other fields are the same on all ranks.
    """

    epoch: int
    iteration: int
    steps: int | None
    stop: tuple[str, str, tuple[int, ...]] | None = None
    data: DataPlace | None = field(default=None, compare=False)


class ProgressTracker:
    """Follows one trainer's events, and has the last point that it reached in ``latest``."""

    def __init__(self, trainer: Engine, is_resuming: Callable[[], bool]) -> None:
        self._is_resuming = is_resuming
        self.latest: Progress | None = None
        self.data = DataTracker(trainer)
        self._skips_completed = False
        add_in_phase(trainer, Events.STARTED, self._started, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_STARTED, self._epoch_started, Phase.CLEAR)
        add_in_phase(trainer, Events.ITERATION_COMPLETED, self._stepped, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_COMPLETED, self._epoch_completed, Phase.CLEAR)
        points = Events.EPOCH_STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
        add_in_phase(trainer, points, self._handlers_have_run, Phase.MEASURE)
        trainer.add_event_handler(Events.TERMINATE_SINGLE_EPOCH, self._epoch_terminated)
        add_in_phase(trainer, Events.TERMINATE | Events.COMPLETED, self._ended, Phase.CLEAR)

    def _started(self, trainer: Engine) -> None:
        self.latest, self._skips_completed = None, False

    def _epoch_started(self, trainer: Engine) -> None:
        # As the engine counts, where a run begins with a loaded state.
        state, steps = trainer.state, internals.steps_already_done(trainer)
        if steps is None and self.latest is None and state.epoch_length:
            steps = state.iteration % state.epoch_length
        # A trainer that was loaded by hand has a new loader, which would start from the first epoch.
        data, is_first_pass = state.dataloader, self.latest is None and internals.batches_of(trainer) is None
        if is_first_pass and not self._is_resuming() and isinstance(data, TrainLoader) and data._is_untouched:
            data._wind_to(state.iteration)
        self._note(trainer, steps or 0)

    def _stepped(self, trainer: Engine) -> None:
        self.data.is_ahead = False
        if self.latest is not None:
            self._note(trainer, (self.latest.steps or 0) + 1)

    def _epoch_completed(self, trainer: Engine) -> None:
        self._note(trainer, None)

    def _epoch_terminated(self, trainer: Engine, iter_counter: int = 0) -> None:
        self._skips_completed = trainer.should_terminate_single_epoch == "skip_epoch_completed"

    def _ended(self, trainer: Engine) -> None:
        """``terminate_epoch`` can end the last epoch with no EPOCH_COMPLETED."""
        if self._skips_completed:
            self._note(trainer, None)

    def _handlers_have_run(self, trainer: Engine) -> None:
        """They may have set the loader's epoch, swapped it, or validated on it."""
        if self.latest is not None:
            self.latest = replace(self.latest, data=self.data.place(trainer))

    def _note(self, trainer: Engine, steps: int | None) -> None:
        self._skips_completed = False
        self.latest = Progress(
            trainer.state.epoch, trainer.state.iteration, steps, data=self.data.place(trainer)
        )
