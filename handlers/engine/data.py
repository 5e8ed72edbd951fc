"""Follows a trainer through its data. An epoch and a pass over the data need not be the same."""

import time
import warnings
import weakref
from typing import Any, NamedTuple

from ignite.engine import Engine, Events

from ...common.generators import generator_states
from ...distributed.data.fingerprints import fingerprint
from ...distributed.data.training.loader import TrainLoader, TrainPass
from . import internals
from .phases import Phase, add_in_phase


class PlainPass(NamedTuple):
    """A pass over data that is no `train_loader`.

    Attributes:
        batches: How many the engine has taken.
        first_digest: Of the first batch, by which a resumed pass checks that it repeats.
        generators: Their states as the pass began, unless a handler began it.
        length: That of the pass before, for data that has no ``len``.
        is_over: The engine has found that there are no more.
    """

    batches: int = 0
    first_digest: str | None = None
    generators: Any = None
    length: int | None = None
    is_over: bool = False


class DataPlace(NamedTuple):
    """Where one rank is in the trainer's data.

    Attributes:
        train_loader: Its state, if that is the data.
        plain: The fields of the `PlainPass`, for any other.
        is_swapped: ``set_data`` has replaced what ``run`` was given.
        others: The states of the train loaders that the trainer had before.
    """

    train_loader: Any = None
    plain: Any = None
    is_swapped: bool = False
    others: tuple[Any, ...] = ()


class DataTracker:
    """Follows one trainer's events, and tells its `DataPlace`.

    Attributes:
        is_ahead: The engine has asked for a batch that no step has finished with.
    """

    def __init__(self, trainer: Engine) -> None:
        self._started(trainer)
        add_in_phase(trainer, Events.STARTED, self._started, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_STARTED, self._epoch_started, Phase.LAST)
        add_in_phase(trainer, Events.DATALOADER_STOP_ITERATION, self._ran_out, Phase.LAST)
        add_in_phase(trainer, Events.GET_BATCH_COMPLETED, self._fetched, Phase.CLEAR)
        add_in_phase(trainer, Events.EPOCH_COMPLETED, self._epoch_completed, Phase.CLEAR)

    def place(self, trainer: Engine) -> DataPlace:
        self._follow(trainer)
        data, batches = trainer.state.dataloader, internals.batches_of(trainer)
        others = (*self._unmet, *(each._state_at(None) for each in self._loaders if each is not data))
        if not isinstance(data, TrainLoader):
            return DataPlace(None, self._pass._asdict(), self.is_swapped(trainer), others)
        state = data._state_at(batches.place_to_resume if isinstance(batches, TrainPass) else data._loaded)
        return DataPlace(state, None, self.is_swapped(trainer), others)

    def is_swapped(self, trainer: Engine) -> bool:
        return trainer.state.dataloader is not self._given

    def go_on(self, trainer: Engine, plain: PlainPass, unmet: tuple[Any, ...], lacks_swap: bool) -> None:
        """After a resume. ``unmet`` are the states of train loaders that the trainer may come back to."""
        self._pass, self._unmet, self._lacks_swap = plain, list(unmet), lacks_swap
        self._batches_id = id(internals.batches_of(trainer))

    def _started(self, trainer: Engine) -> None:
        self.is_ahead = self._lacks_swap = self._had_no_length = False
        self._given, self._started_at = trainer.state.dataloader, time.monotonic()
        self._pass = PlainPass()
        self._batches_id: int | None = None
        self._loaders: weakref.WeakSet[TrainLoader] = weakref.WeakSet()
        self._unmet: list[Any] = []

    def _epoch_started(self, trainer: Engine) -> None:
        self._had_no_length = trainer.state.epoch_length is None
        lacks_swap, self._lacks_swap = self._lacks_swap, False
        if internals.batches_of(trainer) is not None:
            return
        self._begin_pass(trainer, self._pass.length)
        if lacks_swap:
            warnings.warn(
                "The saved run had changed its data with set_data, but this one goes on with the data that "
                "run() was given. Call set_data at STARTED too, by the restored epoch and iteration.",
                stacklevel=1,
            )

    def _ran_out(self, trainer: Engine) -> None:
        self.is_ahead = True
        self._begin_pass(trainer, self._pass.batches)

    def _begin_pass(self, trainer: Engine, length: int | None) -> None:
        """The engine is about to make an iterator."""
        is_plain = not isinstance(trainer.state.dataloader, TrainLoader)
        self._pass = PlainPass(generators=generator_states() if is_plain else None, length=length)
        self._batches_id = None

    def _fetched(self, trainer: Engine) -> None:
        self.is_ahead = True
        self._follow(trainer)
        if not isinstance(trainer.state.dataloader, TrainLoader):
            if not self._pass.batches:
                self._pass = self._pass._replace(first_digest=fingerprint(trainer.state.batch))
            self._pass = self._pass._replace(batches=self._pass.batches + 1)

    def _epoch_completed(self, trainer: Engine) -> None:
        # The engine fires no event as it finds the length of the first epoch.
        if self._had_no_length and trainer.state.epoch_length is not None:
            self._pass = self._pass._replace(length=self._pass.batches, is_over=True)

    def _follow(self, trainer: Engine) -> None:
        """``set_data`` and ``terminate_epoch`` begin a pass with no event."""
        batches = internals.batches_of(trainer)
        if batches is None or id(batches) == self._batches_id:
            return
        if self._batches_id is not None:
            self._pass = PlainPass()
        self._batches_id = id(batches)
        # One that the run has built itself will be built anew.
        loader = batches.loader if isinstance(batches, TrainPass) else None
        if loader is not None and loader not in self._loaders and loader._built_at <= self._started_at:
            self._loaders.add(loader)
            self._meet(trainer, loader)

    def _meet(self, trainer: Engine, loader: TrainLoader) -> None:
        for state in self._unmet:
            if loader._settings().items() <= state.items():
                self._unmet.remove(state)
                if loader._is_untouched:
                    loader.load_state_dict({**state, "place": None})
                    internals.set_batches(trainer, iter(loader))
                return
