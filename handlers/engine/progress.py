"""How far a trainer has got. Its own state cannot tell an epoch's last step from the epoch's end."""

from dataclasses import dataclass

from ignite.engine import Engine, Events

from ...distributed.data.training import TrainLoader
from . import internals
from .phases import Phase, add_in_phase


@dataclass(frozen=True)
class Progress:
    """A point from which a run can go on.

    Attributes:
        epoch: The last epoch that started.
        iteration: The last step that was completed.
        steps: How many steps of ``epoch`` are done, or None once its EPOCH_COMPLETED has fired.
        loader: The state of the `train_loader`, if that is the data.
        stop: The fields of the `StopReason`, if there is one.
    """

    epoch: int
    iteration: int
    steps: int | None
    loader: dict[str, int] | None = None
    stop: tuple[str, str, tuple[int, ...]] | None = None


class ProgressTracker:
    """Follows one trainer's events, and has the last point that it reached in ``latest``."""

    def __init__(self, trainer: Engine) -> None:
        self.latest: Progress | None = None
        add_in_phase(trainer, Events.STARTED, self._started, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_STARTED, self._epoch_started, Phase.CLEAR)
        add_in_phase(trainer, Events.ITERATION_COMPLETED, self._stepped, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_COMPLETED, self._epoch_completed, Phase.CLEAR)

    def _started(self, trainer: Engine) -> None:
        self.latest = None

    def _epoch_started(self, trainer: Engine) -> None:
        # As the engine counts, where a run begins with a loaded state.
        state, steps = trainer.state, internals.steps_already_done(trainer)
        if steps is None and self.latest is None and state.epoch_length:
            steps = state.iteration % state.epoch_length
        # A trainer that was loaded by hand has a new loader, which would start from the first epoch.
        data = state.dataloader
        if self.latest is None and isinstance(data, TrainLoader) and not data._position:
            data._seek(state.iteration)
        self._note(trainer, steps or 0)

    def _stepped(self, trainer: Engine) -> None:
        if self.latest is not None:
            self._note(trainer, (self.latest.steps or 0) + 1)

    def _epoch_completed(self, trainer: Engine) -> None:
        self._note(trainer, None)

    def _note(self, trainer: Engine, steps: int | None) -> None:
        state = trainer.state
        loader = state.dataloader.state_dict() if isinstance(state.dataloader, TrainLoader) else None
        self.latest = Progress(state.epoch, state.iteration, steps, loader)
