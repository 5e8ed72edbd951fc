"""Runs an evaluator during training."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from ignite.engine import Engine, Events

from ...distributed.discovery import GroupLike
from ..early_stopping import EarlyStopping
from ..engine.phases import Phase, add_in_phase
from ..engine.run import Run, RunsEvaluator
from .evaluate import evaluate_for, is_monai_evaluator
from .models import Models, named_models


class Validation(RunsEvaluator):
    """Runs an evaluator during training, by default after each epoch.

    It calls `evaluate`, and the results are in ``evaluator.state.metrics``. The evaluator's `EarlyStopping`,
    `Checkpoint` and `TensorBoard` learn from it which trainer they belong to. Attach it on every rank.

    Example:
        >>> from instep.metrics import Average
        >>> trainer, evaluator = Engine(lambda engine, batch: None), Engine(lambda engine, batch: batch)
        >>> Average().attach(evaluator, "mean")
        >>> Validation(evaluator, [1.0, 2.0]).attach(trainer)
        >>> state = trainer.run(range(10), max_epochs=2)
        >>> evaluator.state.metrics
        {'mean': 1.5}

    Args:
        evaluator: The engine to run, with its metrics attached.
        loader: This rank's validation batches, usually from `eval_loader`.
        event: The trainer's event at which to validate, such as ``Events.ITERATION_COMPLETED(every=500)``.
        model: The models whose buffers are copied from rank 0, as for `evaluate`.
        group: The ranks that take part, by default all. Give the loader and the metrics the same group.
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
        """Attaches the handler to the trainer, which is ``engine``."""
        Run.of(engine).mark_validated_by(Run.of(self.evaluator))
        engine.add_event_handler(self._event, self)
        add_in_phase(engine, Events.STARTED, partial(_hand_over_stoppers, self.evaluator), Phase.CLEAR)
        if is_monai_evaluator(self.evaluator):
            add_in_phase(self.evaluator, Events.EPOCH_STARTED, _take_trainers_epoch, Phase.CLEAR)

    def __call__(self, engine: Engine) -> None:
        """Validates now, for the trainer ``engine``. Every rank must call it at the same step."""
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
