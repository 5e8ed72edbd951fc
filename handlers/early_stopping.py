"""Stops all ranks together when a score has stopped improving."""

import logging
import math
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events

from ..common.arguments import check_choice, check_int, check_number
from ..distributed.discovery import GroupLike, channel_of
from .engine.phases import Phase, add_in_phase, keep_in_order
from .engine.run import check_engine, resuming, run_by
from .engine.scores import Score, ScoreSource
from .engine.stopping import StopReason, clear_reason_at_start, stop

_STATE_VERSION = 1


class EarlyStopping:
    """Stops the trainer after ``patience`` scores in a row that did not improve. NaN never improves.

    Args:
        score_function: A metric's name, or a function of the engine that the handler is attached to.
        trainer: The engine to stop. It may be left out if `set_trainer` gives it later, if one
            of its handlers runs the evaluator, or if the handler is attached to the trainer itself.
        threshold: By how much a score must beat the best one.
        cumulative: Measure from the last score that improved, and not from the best seen.
        threshold_mode: "abs", or "rel" for a fraction of the best score's size.
        mode: "max" if higher is better, or "min".
        min_delta, min_delta_mode, cumulative_delta: ignite's older names for three of the above.
    """

    _phase = Phase.STOP

    def __init__(
        self,
        patience: int,
        score_function: ScoreSource,
        trainer: Engine | None = None,
        threshold: float = 0.0,
        cumulative: bool = False,
        threshold_mode: str = "abs",
        mode: str = "max",
        min_delta: float | None = None,
        min_delta_mode: str | None = None,
        cumulative_delta: bool | None = None,
        *,
        group: GroupLike = None,
    ) -> None:
        self.patience = check_int("patience", patience, minimum=1)
        self.threshold = check_number(
            "threshold", _renamed("threshold", threshold, "min_delta", min_delta), 0
        )
        self.threshold_mode = _renamed("threshold_mode", threshold_mode, "min_delta_mode", min_delta_mode)
        self.cumulative = _renamed("cumulative", cumulative, "cumulative_delta", cumulative_delta)
        self.mode = mode
        check_choice("threshold_mode", self.threshold_mode, ("abs", "rel"))
        check_choice("mode", mode, ("max", "min"))
        self._score, self._group = Score(score_function), group
        self.trainer: Engine | None = None
        self._resets_with_trainer = False
        self.reset()
        if trainer is not None:
            self.set_trainer(trainer)

    def set_trainer(self, trainer: Engine) -> None:
        """Names the engine to stop, where it is built after the handler."""
        self.trainer = check_engine("trainer", trainer)
        clear_reason_at_start(trainer)
        add_in_phase(trainer, Events.STARTED, self._trainer_started, Phase.CLEAR)

    def attach(
        self,
        engine: Engine,
        event: Any = None,
        reset_engine: Engine | None = None,
        reset_event: Any = Events.STARTED,
    ) -> None:
        """Scores each run of an evaluator, or each epoch of the trainer, unless ``event`` says when.

        It starts afresh whenever the trainer does, or else at ``reset_event`` of ``reset_engine``.
        """
        if event is None:
            add_in_phase(engine, Events.EPOCH_COMPLETED, self._if_trainer, Phase.STOP)
            add_in_phase(engine, Events.COMPLETED, self._if_evaluator, Phase.STOP)
        else:
            engine.add_event_handler(event, self)
            keep_in_order(engine)
        if reset_engine is None and reset_event == Events.STARTED:
            self._resets_with_trainer = True
        else:
            (reset_engine or engine).add_event_handler(reset_event, self._reset_unless_loaded)

    def __call__(self, engine: Engine) -> None:
        if (trainer := self._trainer_for(engine)) is None:
            # A trial run of one epoch gets here too, and should not fail.
            warnings.warn(
                "EarlyStopping has no trainer to stop. Pass trainer=, or call set_trainer.", stacklevel=1
            )
            return
        if trainer in resuming:
            return
        channel, tag = channel_of(self._group), f"EarlyStopping(patience={self.patience}, mode={self.mode!r})"
        if self.trainer is None:
            self.set_trainer(trainer)
        score = self._score.agree(engine, channel, tag)
        self._was_loaded = False

        if self._beats_best(score, self._margin()):
            self.best_score, self.counter = score, 0
            return
        if not self.cumulative and self._beats_best(score, 0.0):
            self.best_score = score
        self.counter += 1
        # The evaluator may be run once more after the training has ended.
        if self.counter >= self.patience and trainer.last_event_name is not Events.COMPLETED:
            message = f"the best score is {self.best_score}, and the last {self.counter} did not improve"
            stop(trainer, StopReason("EarlyStopping", message), channel.rank, logging.INFO)

    def reset(self) -> None:
        self.counter = 0
        self.best_score: float | None = None
        self._was_loaded = False

    def state_dict(self) -> "OrderedDict[str, Any]":
        state = {
            "counter": self.counter,
            "best_score": self.best_score,
            "threshold_mode": self.threshold_mode,
        }
        return OrderedDict(version=_STATE_VERSION, **state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the state of ignite's EarlyStopping too."""
        if state_dict.get("version", _STATE_VERSION) != _STATE_VERSION:
            raise ValueError(f"This state has version {state_dict['version']}. Upgrade instep to load it.")
        if not {"counter", "best_score"} <= state_dict.keys():
            raise ValueError(f"Expected the keys 'counter' and 'best_score', got {list(state_dict)}")
        best = state_dict["best_score"]
        self.counter, self.best_score = (
            state_dict["counter"],
            None if best is None or math.isnan(best) else best,
        )
        self.threshold_mode = state_dict.get("threshold_mode", self.threshold_mode)
        self._was_loaded = True

    def _margin(self) -> float:
        if self.best_score is None or math.isinf(self.best_score):
            return 0.0
        return self.threshold * (abs(self.best_score) if self.threshold_mode == "rel" else 1)

    def _beats_best(self, score: float, margin: float) -> bool:
        if self.best_score is None:
            return not math.isnan(score)
        return score > self.best_score + margin if self.mode == "max" else score < self.best_score - margin

    def _trainer_for(self, engine: Engine) -> Engine | None:
        # An engine that runs a single epoch is an evaluator, and stopping it would stop nothing.
        return self.trainer or run_by(engine) or (engine if engine.state.max_epochs != 1 else None)

    def _if_trainer(self, engine: Engine) -> None:
        if self._trainer_for(engine) is engine:
            self(engine)

    def _if_evaluator(self, engine: Engine) -> None:
        if self._trainer_for(engine) is not engine:
            self(engine)

    def _trainer_started(self, trainer: Engine) -> None:
        if self._resets_with_trainer and trainer.state.iteration == 0:
            self._reset_unless_loaded()

    def _reset_unless_loaded(self) -> None:
        if not self._was_loaded:
            self.reset()


def _renamed(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    if old_value is None:
        return value
    warnings.warn(f"{old_name} is now called {name}", DeprecationWarning, stacklevel=3)
    return old_value
