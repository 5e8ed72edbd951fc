"""The TextLog handler, and the events at which it writes."""

import os
from typing import TextIO

from ignite.engine import Engine, Events

from ...distributed.discovery import GroupLike
from ..engine import internals
from ..engine.phases import Phase
from ..engine.reporting import add_on_rank_zero
from ..engine.run import Run
from .destination import Destination
from .evaluators import EvaluatorSearch
from .report import EngineReport

# A run can get to these without EPOCH_COMPLETED.
_AFTER_AN_EPOCH = Events.EPOCH_STARTED | Events.TERMINATE | Events.COMPLETED


class TextLog:
    """Prints what happens in a run as plain lines, from rank 0.

    Attach it to the trainer only. It tells where the run resumed, each epoch's loss, learning rate and time,
    the results of the trainer's evaluators, each new best file of a `Checkpoint`, and why the run ended. On
    an evaluator that runs alone, it prints that evaluator's results. It never communicates, and if a write
    fails it warns once and the run goes on. The reference page "Handler rules" explains each line.

    Example:
        >>> trainer = Engine(lambda engine, loss: loss)
        >>> TextLog().attach(trainer)
        >>> state = trainer.run([0.5, 0.25], max_epochs=2)
        Epoch 1/2: loss 0.3750, 2 steps in ...
        Epoch 2/2: loss 0.3750, 2 steps in ...
        Finished at epoch 2, iteration 4, after ...

    Args:
        file: A text stream, or a local path. A file is appended to, so a resumed run keeps the earlier lines.
            The default is standard output.
        group: The group whose rank 0 writes, by default all ranks.

    Note:
        ignite does not announce that an engine starts, so ``TextLog`` searches the trainer's handlers for
        evaluators, at the start and again between epochs. It misses an evaluator if all of this holds: it is
        run with plain ``run``, it has no handler from ``instep.handlers``, and it is built within the call
        that runs it or lies more than four functions or attributes away. Run that one with `evaluate`.
    """

    def __init__(
        self, file: TextIO | str | os.PathLike[str] | None = None, *, group: GroupLike = None
    ) -> None:
        self._destination, self._group = Destination(file), group

    def attach(self, engine: Engine) -> None:
        """Logs ``engine`` and its evaluators. No line comes twice if those have a log to the same place."""
        run = Run.of(engine)
        if self._destination.key in run.listeners:
            return
        run.listeners[self._destination.key] = report = EngineReport(run, self._destination, self._group)
        EvaluatorSearch().attach(engine)
        for event, work, phase in (
            (Events.STARTED, report.before_start, Phase.CLEAR),
            (Events.STARTED, report.after_start, Phase.REPORT),
            (_AFTER_AN_EPOCH, report.end_unfinished_epoch, Phase.CLEAR),
            (Events.EPOCH_STARTED, report.epoch_started, Phase.LAST),
            (Events.ITERATION_COMPLETED, report.step_completed, Phase.REPORT),
            (Events.EPOCH_COMPLETED, report.before_epoch_end, Phase.CLEAR),
            (Events.EPOCH_COMPLETED, report.after_epoch_end, Phase.LAST),
            (Events.TERMINATE, report.terminated, Phase.LAST),
            (Events.COMPLETED, report.results_are_in, Phase.MEASURE),
            (Events.COMPLETED, report.completed, Phase.LAST),
        ):
            add_on_rank_zero(engine, event, work, self._group, phase)
        internals.around_each_run(engine, report.running)
