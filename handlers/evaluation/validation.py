"""Runs an evaluator during training."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

from ignite.engine import Engine, Events

from ...distributed.discovery import GroupLike
from ..early_stopping import EarlyStopping
from ..engine.phases import Phase, add_in_phase
from ..engine.run import Run, RunsEvaluator
from .evaluate import Models, evaluate_for, named_models


class Validation(RunsEvaluator):
    """Calls `evaluate` after each of the trainer's epochs, or at ``event``.

    The results are in ``evaluator.state.metrics``. The evaluator's `EarlyStopping`, `Checkpoint` and
    `TensorBoard` learn from it which trainer they belong to.
    """

    def __init__(
        self,
        evaluator: Engine,
        loader: Iterable[Any],
        *,
        event: Any = Events.EPOCH_COMPLETED,
        model: Models = None,
        group: GroupLike = None,
    ) -> None:
        self.evaluator = Run.of(evaluator, "evaluator").engine
        if not isinstance(loader, Iterable):
            raise TypeError(f"loader must be iterable, got {loader!r}")
        self.loader = loader
        self._event, self._model, self._group = event, list(named_models(model).values()), group

    def attach(self, engine: Engine) -> None:
        Run.of(engine).mark_validated_by(Run.of(self.evaluator))
        engine.add_event_handler(self._event, self)
        add_in_phase(engine, Events.STARTED, partial(_hand_over_stoppers, self.evaluator), Phase.CLEAR)
        if "global_epoch" in inspect.signature(self.evaluator.run).parameters:
            add_in_phase(self.evaluator, Events.EPOCH_STARTED, _take_trainers_epoch, Phase.CLEAR)

    def __call__(self, engine: Engine) -> None:
        trainer = Run.of(engine)
        trainer.mark_validated_by(Run.of(self.evaluator))
        evaluate_for(trainer, self.evaluator, self.loader, self._model, self._group)


def _take_trainers_epoch(evaluator: Engine) -> None:
    """MONAI's evaluators count in their trainer's epochs, as in ``best_metric_epoch``."""
    if (trainer := Run.of(evaluator).parent) is not None:
        evaluator.state.epoch = max(trainer.engine.state.epoch, evaluator.state.epoch)


def _hand_over_stoppers(evaluator: Engine, trainer: Engine) -> None:
    """At once, since a checkpoint from before the first validation must not hold another trainer's scores."""
    for handler in Run.of(evaluator).handlers:
        if isinstance(handler, EarlyStopping):
            handler._serve(trainer)
