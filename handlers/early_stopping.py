"""Stops all ranks together when a score has stopped improving."""

import logging
import math
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ignite.base import ResettableHandler, Serializable
from ignite.engine import Engine, Events

from ..common.arguments import check_choice, check_int, check_number
from ..distributed.discovery import GroupLike, channel_of
from .engine.phases import Phase, add_in_phase, keep_in_order
from .engine.run import Role, Run
from .engine.scores import Scorer, ScoreSource, check_score_source
from .engine.stopping import StopReason, logger

_STATE_VERSION = 1


def _older_name(old_name: str, name: str) -> Any:
    def read(stopper: Any) -> Any:
        _warn_of_older_name(old_name, name)
        return getattr(stopper, name)

    def write(stopper: Any, value: Any) -> None:
        _warn_of_older_name(old_name, name)
        setattr(stopper, name, value)

    return property(read, write, doc=f"ignite's older name for ``{name}``.")


def _warn_of_older_name(old_name: str, name: str) -> None:
    warnings.warn(f"{old_name} is now called {name}", DeprecationWarning, stacklevel=3)


class EarlyStopping(Serializable, ResettableHandler):
    """Stops training on all ranks once a score has not improved for ``patience`` evaluations in a row.

    It takes the arguments of ignite's handler. Attach it on every rank, usually to the evaluator. NaN is
    never an improvement. It starts afresh when the trainer does, but a state that you have loaded survives
    the start of the run.

    Example:
        >>> trainer, losses = Engine(lambda engine, batch: None), iter([0.9, 0.5, 0.6, 0.7, 0.1])
        >>> EarlyStopping(2, lambda engine: next(losses), mode="min").attach(trainer)
        >>> state = trainer.run(range(10), max_epochs=5)
        >>> state.epoch, state.stop_reason.message
        (4, 'the best score is 0.5, and the last 2 did not improve')

    Args:
        patience: How many scores in a row may fail to improve. The last of them stops the run.
        score_function: A metric's name, or a function of the engine that the handler is attached to.
        trainer: The engine to stop. By default it is the one given to `set_trainer`, or else the one that
            runs the evaluator, so one evaluator can serve several trainers in turn. A handler that is
            attached to a trainer stops that trainer.
        threshold: By how much a score must beat the best one to count as an improvement.
        cumulative: Compare with the last score that counted as an improvement, so that small gains add up.
            By default a score is compared with the best one seen.
        threshold_mode: "abs" if ``threshold`` is a difference, or "rel" if it is a fraction of the best
            score's absolute value.
        mode: "max" if a higher score is better, or "min" if a lower one is.
        min_delta: ignite's deprecated name for ``threshold``.
        min_delta_mode: ignite's deprecated name for ``threshold_mode``.
        cumulative_delta: ignite's deprecated name for ``cumulative``.
        group: The ranks that stop together, by default all.

    Attributes:
        best_score: The score to beat, or None before the first one.
        counter: How many scores in a row have not improved.
    """

    min_delta = _older_name("min_delta", "threshold")
    min_delta_mode = _older_name("min_delta_mode", "threshold_mode")
    cumulative_delta = _older_name("cumulative_delta", "cumulative")
    logger = logger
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
        if min_delta is not None:
            _warn_of_older_name("min_delta", "threshold")
            threshold = min_delta
        if min_delta_mode is not None:
            _warn_of_older_name("min_delta_mode", "threshold_mode")
            threshold_mode = min_delta_mode
        if cumulative_delta is not None:
            _warn_of_older_name("cumulative_delta", "cumulative")
            cumulative = cumulative_delta
        check_choice("threshold_mode", threshold_mode, ("abs", "rel"))
        check_choice("mode", mode, ("max", "min"))
        self.threshold = check_number("threshold", threshold, 0)
        self.threshold_mode, self.cumulative, self.mode = threshold_mode, cumulative, mode
        self.score_function = check_score_source(score_function)
        self._scorer, self._group = Scorer(), group
        self._trainer: Engine | None = None
        self._is_trainer_named = self._resets_with_trainer = self._has_own_reset = False
        self.reset()
        if trainer is not None:
            self.set_trainer(trainer)

    @property
    def trainer(self) -> Engine | None:
        """The engine to stop: the one that you named, or else the last one for which there was a score."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Engine | None) -> None:
        if trainer is None:
            self._trainer, self._is_trainer_named = None, False
        else:
            self.set_trainer(trainer)

    def set_trainer(self, trainer: Engine) -> None:
        """Names the engine to stop. Use it if the trainer is built after the handler."""
        Run.of(trainer, "trainer").mark_trainer()
        self._is_trainer_named = True
        self._follow(trainer)

    def attach(
        self,
        engine: Engine,
        event: Any = None,
        reset_engine: Engine | None = None,
        reset_event: Any = Events.STARTED,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Scores each run of an evaluator, or each epoch of a trainer.

        Args:
            engine: The engine that has the score.
            event: When to score, in place of that default.
            reset_engine: The engine whose ``reset_event`` makes the handler start afresh. If you give neither
                argument, that happens whenever the trainer starts from iteration 0.
            reset_event: That event. Without ``reset_engine`` it is an event of ``engine``.
            args: Accepted and not used, as in ignite.
            kwargs: Accepted and not used, as in ignite.
        """
        run = Run.of(engine)
        if event is None:
            run.add_after_each_result(self, Phase.STOP, self._stops)
        else:
            engine.add_event_handler(event, self)
            keep_in_order(engine)
            if not self._is_trainer_named:
                run.mark_decided_at(event)
        if reset_engine is None and reset_event == Events.STARTED:
            self._resets_with_trainer = True
        else:
            self._has_own_reset = True
            (reset_engine or engine).add_event_handler(reset_event, self._reset_unless_loaded)

    def __call__(self, engine: Engine) -> None:
        """Takes one score from ``engine``, and stops the trainer if the patience has run out."""
        if (trainer := self._trainer_for(engine)) is None:
            # A trial run of one epoch gets here too, and should not fail.
            warnings.warn(
                "EarlyStopping has no trainer to stop. Pass trainer=, or call set_trainer.", stacklevel=1
            )
            return
        if (run := Run.of(trainer)).is_resuming:
            return
        self._serve(trainer)
        channel, tag = channel_of(self._group), self._describe()
        score = self._scorer.agree(self.score_function, engine, channel, tag)
        self._was_loaded = False

        if self._beats_best(score, self._margin()):
            self.best_score, self.counter = score, 0
            return
        if not self.cumulative and self._beats_best(score, 0.0):
            self.best_score = score
        self.counter += 1
        # The evaluator may be run once more after the training has ended.
        if self._has_run_out() and trainer.last_event_name is not Events.COMPLETED:
            message = f"the best score is {self.best_score}, and the last {self.counter} did not improve"
            run.stop(StopReason("EarlyStopping", message), channel.rank, logging.INFO, self.logger)

    def reset(self) -> None:
        """Forgets the best score, and sets the counter to 0."""
        self.counter = 0
        self.best_score: float | None = None
        self._was_loaded = False

    def state_dict(self) -> "OrderedDict[str, Any]":
        """Returns the best score and the counter, for a checkpoint."""
        state = {
            "counter": self.counter,
            "best_score": self.best_score,
            "threshold_mode": self.threshold_mode,
        }
        return OrderedDict(version=_STATE_VERSION, **state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the result of `state_dict`, or the state of ignite's ``EarlyStopping``."""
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
        # A state from a resume belongs to that trainer, and must not survive the start of the next.
        self._was_loaded = self._trainer is None or not Run.of(self._trainer).is_resuming

    def _has_run_out(self) -> bool:
        return self.counter >= self.patience

    def _margin(self) -> float:
        if self.best_score is None or math.isinf(self.best_score):
            return 0.0
        return self.threshold * (abs(self.best_score) if self.threshold_mode == "rel" else 1)

    def _beats_best(self, score: float, margin: float) -> bool:
        if self.best_score is None:
            return not math.isnan(score)
        return score > self.best_score + margin if self.mode == "max" else score < self.best_score - margin

    def _describe(self) -> str:
        """All by which a rank decides, besides the score. Ranks that differ in it would stop apart."""
        name = f"EarlyStopping(patience={self.patience}, mode={self.mode!r}"
        if self.threshold:
            name += f", threshold={float(self.threshold)}, threshold_mode={self.threshold_mode!r}"
            name += f", cumulative={bool(self.cumulative)}"
        best = None if self.best_score is None else float(self.best_score)
        return f"{name}, best_score={best}, counter={int(self.counter)})"

    def _stops(self, engine: Engine) -> bool:
        return engine is self._trainer if self._is_trainer_named else Run.of(engine).is_trainer

    def _trainer_for(self, engine: Engine) -> Engine | None:
        if self._is_trainer_named:
            # As in ignite, the score function may be given anything.
            self._warn_if_out_of_date(Run.of(engine).parent if isinstance(engine, Engine) else None)
            return self._trainer
        run = Run.of(engine)
        run.mark_decided_at(engine.last_event_name)
        if (trainer := run.trainer) is not None:
            run.warn_if_in_doubt("EarlyStopping", "Pass trainer= to say which to stop.")
            return trainer.engine
        # Stopping an engine makes sense only while it has steps to come.
        has_ended = engine.last_event_name in (Events.EPOCH_COMPLETED, Events.COMPLETED, None)
        return engine if run.role is Role.UNSTATED and not has_ended else self._trainer

    def _warn_if_out_of_date(self, parent: Run | None) -> None:
        has_ended = self._trainer is not None and self._trainer.last_event_name is Events.COMPLETED
        if has_ended and parent is not None and parent.is_trainer and parent.engine is not self._trainer:
            warnings.warn(
                "EarlyStopping's trainer has finished, and it does not stop the one that now runs the "
                "evaluator. Call set_trainer with that one, or leave trainer= out.",
                stacklevel=1,
            )

    def _serve(self, trainer: Engine) -> None:
        """One evaluator may serve several trainers in turn, and their scores must not compete."""
        if not self._is_trainer_named and trainer is not self._trainer:
            if self._trainer is not None and not self._has_own_reset:
                self._reset_unless_loaded()
            self._follow(trainer)

    def _follow(self, trainer: Engine) -> None:
        self._trainer = trainer
        if not trainer.has_event_handler(self._trainer_started, Events.STARTED):
            add_in_phase(trainer, Events.STARTED, self._trainer_started, Phase.CLEAR)

    def _trainer_started(self, trainer: Engine) -> None:
        if self._resets_with_trainer and trainer.state.iteration == 0:
            self._reset_unless_loaded()

    def _reset_unless_loaded(self) -> None:
        if not self._was_loaded:
            self.reset()
