"""How far a trainer has got. Its own state cannot tell an epoch's last step from the epoch's end."""

import weakref
from dataclasses import astuple, dataclass, replace

from ignite.engine import Engine, Events

from ...distributed.data.training import TrainLoader
from .phases import Phase, add_in_phase
from .run import resuming
from .stopping import stop_reason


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


class Tracker:
    """Follows one trainer, for all the Checkpoints that save it.

    Attributes:
        runs: How many times it has started.
        has_resumer: Some Checkpoint resumes this trainer.
    """

    def __init__(self, trainer: Engine) -> None:
        self.runs = 0
        self.has_resumer = False
        self.latest: Progress | None = None
        add_in_phase(trainer, Events.STARTED, self._started, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_STARTED, self._epoch_started, Phase.CLEAR)
        add_in_phase(trainer, Events.ITERATION_COMPLETED, self._stepped, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_COMPLETED, self._epoch_completed, Phase.CLEAR)

    def progress(self, trainer: Engine) -> Progress | None:
        """None if the trainer's state was set from outside, and not reached by running."""
        if self.latest is None or trainer.state.iteration - self.latest.iteration not in (0, 1):
            return None
        reason = stop_reason(trainer)
        return replace(self.latest, stop=None if reason is None else astuple(reason))

    def _started(self, trainer: Engine) -> None:
        self.runs += 1
        self.latest = None
        resuming.discard(trainer)

    def _epoch_started(self, trainer: Engine) -> None:
        # As the engine counts, where a run begins with a loaded state.
        state, steps = trainer.state, trainer._init_iter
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


_trackers: "weakref.WeakKeyDictionary[Engine, Tracker]" = weakref.WeakKeyDictionary()


def tracker_of(trainer: Engine) -> Tracker:
    if trainer not in _trackers:
        _trackers[trainer] = Tracker(trainer)
    return _trackers[trainer]
