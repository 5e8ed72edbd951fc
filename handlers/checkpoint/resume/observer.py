"""Follows a trainer that is saved, for what no ``state_dict`` shows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from ignite.engine import Engine, Events
from torch.optim import Optimizer

from ...engine import internals
from ...engine.phases import Phase, add_in_phase
from ...engine.references import reachable
from ...engine.run import Run
from .gradients import watch_steps
from .parameters import of_kind
from .settings import Script


class Observer:
    """One serves all Checkpoints of a trainer.

    Attributes:
        script: How the script set the objects up.
        optimizers: Those in ``to_save``, and those that the trainer's step refers to.
        stepped_for: The last iteration for which the step was called.
    """

    def __init__(self, trainer: Engine) -> None:
        self.script = Script()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.stepped_for = 0
        add_in_phase(trainer, Events.STARTED, self._started, Phase.CLEAR)
        add_in_phase(trainer, Events.ITERATION_STARTED, self._stepping, Phase.LAST)
        internals.around_each_run(trainer, self._running)

    @staticmethod
    def of(trainer: Run, objects: Mapping[str, Any]) -> "Observer":
        """From now on it follows these objects too."""
        found = (each for each in trainer.handlers if isinstance(each, Observer))
        observer = next(found, None) or Observer(trainer.engine)
        observer.script.watch(objects)
        for optimizer in of_kind(objects, Optimizer).values():
            observer._watch(optimizer)
        return observer

    def _watch(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        watch_steps(optimizer)

    def _started(self, trainer: Engine) -> None:
        self.stepped_for = 0
        self.script.run_started()
        if not self.optimizers:
            for _, optimizer in reachable([("the step", internals.step_of(trainer))], Optimizer):
                self._watch(optimizer)

    def _stepping(self, trainer: Engine) -> None:
        if not (trainer.should_terminate or trainer.should_terminate_single_epoch):
            self.stepped_for = trainer.state.iteration

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.script.run_ended()
