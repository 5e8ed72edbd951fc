"""Runs an evaluator during training."""

from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine, Events
from torch.nn import Module

from ...distributed.discovery import GroupLike
from ..engine.run import check_engine, link
from .evaluate import evaluate


class Validation:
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
        model: Module | None = None,
        group: GroupLike = None,
    ) -> None:
        self.evaluator = check_engine("evaluator", evaluator)
        if not isinstance(loader, Iterable):
            raise TypeError(f"loader must be iterable, got {loader!r}")
        self.loader = loader
        self._event, self._model, self._group = event, model, group

    def attach(self, engine: Engine) -> None:
        link(self.evaluator, engine)
        engine.add_event_handler(self._event, self)

    def __call__(self, engine: Engine) -> None:
        link(self.evaluator, engine)
        evaluate(self.evaluator, self.loader, model=self._model, group=self._group)
