"""All that instep knows of one Engine. Handlers ask here, and never guess."""

import logging
import secrets
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace
from enum import Enum
from typing import Any

from ignite.engine import Engine, Events

from ...common.protocols import RUN_ATTRIBUTE
from . import internals
from .data import DataTracker
from .listeners import Evaluation, Listener, Resumption
from .outputs import numbers_in
from .phases import Condition, Phase, add_in_phase, owner_of
from .progress import Progress, ProgressTracker
from .results import each_once
from .stopping import StopReason, logger, outweighs
from .text import above_progress_bars

_OUR_HANDLERS = "instep.handlers."


class Role(Enum):
    TRAINER = "trainer"
    EVALUATOR = "evaluator"
    UNSTATED = "an engine that runs one epoch by itself, and may be either"


class RunsEvaluator:
    """The base of `Validation`, by which a trainer's `Run` finds its evaluators."""

    evaluator: Engine


class DropsRepeats:
    """The base of a handler whose result is the same if a sample comes twice."""


class ChecksBeforeTraining:
    """The base of a handler that finds out before the first step what would make it fail much later.

    Attributes:
        _wants_check: All its ranks are sure to check it. The check communicates, and ``add_event_handler``
            alone tells no rank's `Run` to look.
    """

    _wants_check = False

    def _check_before_training(self) -> None:
        """Every rank calls it."""
        raise NotImplementedError


class Run:
    """An Engine's role, its parent, its progress, why it stopped, and its metrics and handlers.

    `evaluate` and `Validation` state an evaluator, for that run. ``trainer=``, ``to_save``, an attached
    `Validation` and being scored or saved at a step state a trainer. For any other engine there is one
    fallback, in `_guess`.

    Attributes:
        starts: How many times the engine has started.
        is_resuming: It is repeating its first events after a resume. Nothing in those is scored or saved.
        has_resumer: Some Checkpoint resumes it.
        pollers: Its `StopPoller`s, which share their exchanges.
        timers: What each `Every` knows of this engine.
        job: A random name, by which its checkpoints are told from another job's.
        resumed: Where a Checkpoint has put this run back to, if one has.
        listeners: Those that report on it and on its evaluators, by the place that they write to.
    """

    def __init__(self, engine: Engine) -> None:
        self.starts = 0
        self.is_resuming = self.has_resumer = False
        self.pollers: list[Any] = []
        self.timers: dict[Any, Any] = {}
        self.job = secrets.token_hex(8)
        self.resumed: Resumption | None = None
        self.listeners: dict[Hashable, Listener] = {}
        self._metrics_at_start: dict[str, Any] = {}
        self._has_checked_handlers = False
        self._engine = weakref.ref(engine)
        self._is_stated_trainer = self._is_saved = self._is_evaluating = False
        self._has_had_parent = self._has_been_parent = self._has_given_loss = False
        self._stated_parent: Run | None = None
        self._validated: Callable[[], Run | None] = lambda: None
        self._tracker: ProgressTracker | None = None
        _set_stop_reason(engine, getattr(engine.state, "stop_reason", None))
        add_in_phase(engine, Events.STARTED, self._started, Phase.CLEAR)

    @staticmethod
    def of(engine: Engine, argument: str = "engine") -> "Run":
        if not isinstance(engine, Engine):
            raise TypeError(f"{argument} must be an ignite Engine, got {engine!r}")
        run = getattr(engine, RUN_ATTRIBUTE, None)
        # A copy of an engine is another engine.
        if run is None or run._engine() is not engine:
            run = Run(engine)
            setattr(engine, RUN_ATTRIBUTE, run)
        return run

    @property
    def engine(self) -> Engine:
        if (engine := self._engine()) is None:
            raise ReferenceError("This run's Engine no longer exists")
        return engine

    def mark_trainer(self) -> None:
        self._is_stated_trainer = True

    def mark_saved(self) -> None:
        """It is in ``to_save``, and not as "trainer". That counts as much as several epochs."""
        self._is_saved = True

    def mark_decided_at(self, event: Any) -> None:
        """Only a trainer is scored or saved in the middle of an epoch."""
        if event in (Events.ITERATION_STARTED, Events.ITERATION_COMPLETED) and not self._is_evaluating:
            self.mark_trainer()

    def mark_validated_by(self, evaluator: "Run") -> None:
        """States that this engine trains, and that the other validates it."""
        self.mark_trainer()
        evaluator._validated = weakref.ref(self)
        self.check_handlers_before_training()

    @contextmanager
    def evaluating(self, parent: "Run | None") -> Iterator[None]:
        before = self._is_evaluating, self._stated_parent
        self._is_evaluating, self._stated_parent = True, parent
        try:
            yield
        finally:
            self._is_evaluating, self._stated_parent = before

    @property
    def role(self) -> Role:
        if self._is_evaluating:
            return Role.EVALUATOR
        return Role.TRAINER if self._is_stated_trainer else self._guess()[0]

    @property
    def is_trainer(self) -> bool:
        return self.role is Role.TRAINER

    @property
    def parent(self) -> "Run | None":
        """The trainer that runs this evaluator now, or that it will validate and that has yet to start."""
        if self._is_stated_trainer and not self._is_evaluating:
            return None
        return self._stated_parent or self._guess()[1]

    @property
    def trainer(self) -> "Run | None":
        """The run whose training this one is about: itself, its parent, or the last that it validated."""
        return self if self.is_trainer else self.parent or self._last_validated()

    def shows_training(self) -> bool:
        """For where the role is unstated: whether it has an optimizer, gives a loss or runs an evaluator."""
        self._has_given_loss |= "loss" in numbers_in(self.engine.state.output)
        return self._has_given_loss or self._has_been_parent or hasattr(self.engine, "optimizer")

    def warn_if_in_doubt(self, handler: str, cure: str) -> None:
        """For a handler that is about to act on the parent."""
        if (self.engine.state.max_epochs or 1) > 1 and self.parent is not None and self.shows_training():
            warnings.warn(
                f"{handler} takes this engine of several epochs for an evaluator, since a trainer's handler "
                f"runs it. {cure}",
                stacklevel=1,
            )

    def _guess(self) -> tuple[Role, "Run | None"]:
        """The role and the parent, as far as they are not stated."""
        epochs, validated = self.engine.state.max_epochs, self._last_validated()
        seems_to_train = ((epochs or 1) > 1 or self._is_saved) and not self._is_evaluating
        if (around := self._outer()) is not None:
            outer, is_from_handler = around
            if is_from_handler:
                is_its_evaluator = outer.is_trainer or not seems_to_train
            else:
                # The step may also be that of a sweep, which runs whole trainings and then their evaluators.
                is_short = epochs == 1 or (epochs is None and outer.is_trainer)
                runs_once = is_short and not (seems_to_train or self._has_been_parent)
                is_its_evaluator = (runs_once or self._is_evaluating) and (not validated or outer.is_trainer)
            if is_its_evaluator:
                return Role.EVALUATOR, outer
        if seems_to_train:
            return Role.TRAINER, None
        if validated is not None or self._has_had_parent:
            return Role.EVALUATOR, validated if validated is not None and not validated.starts else None
        return Role.UNSTATED if epochs == 1 else Role.TRAINER, None

    def _outer(self) -> tuple["Run", bool] | None:
        """The engine that this one runs inside, and whether a handler of it started this one."""
        running = internals.running_engines()
        engines = [engine for engine, _ in running]
        around = running[engines.index(self.engine) + 1 :] if self.engine in engines else running
        return (Run.of(around[0][0]), around[0][1]) if around else None

    def _last_validated(self) -> "Run | None":
        run = self._validated()
        return run if run is not None and run._engine() is not None else None

    def add_after_each_result(
        self, handler: Callable[[Engine], Any], phase: Phase, is_trainer: Condition | None = None
    ) -> None:
        """After each epoch of a trainer, or each run of any other. Removed from one, it leaves both."""

        def trains(engine: Engine) -> bool:
            return self.is_trainer if is_trainer is None else is_trainer(engine)

        def after_epoch(engine: Engine) -> bool:
            return trains(engine) and engine.has_event_handler(handler, Events.COMPLETED)

        def after_run(engine: Engine) -> bool:
            return not trains(engine) and engine.has_event_handler(handler, Events.EPOCH_COMPLETED)

        add_in_phase(self.engine, Events.EPOCH_COMPLETED, handler, phase, after_epoch)
        add_in_phase(self.engine, Events.COMPLETED, handler, phase, after_run)

    @property
    def handlers(self) -> list[Any]:
        """The objects behind the engine's handlers, metrics among them, in an order that repeats."""
        return [owner_of(handler) for handler in internals.handlers_of(self.engine)]

    @property
    def repeats_count(self) -> bool:
        """Whether a repeated sample may skew a result, as in any metric or any handler of the user's."""
        handlers = self.handlers
        are_ours = all(str(getattr(each, "__module__", "")).startswith(_OUR_HANDLERS) for each in handlers)
        return not (are_ours and any(isinstance(each, DropsRepeats) for each in handlers))

    @property
    def evaluators(self) -> list["Run"]:
        """Those of the `Validation`s among its handlers."""
        engines = (handler.evaluator for handler in self.handlers if isinstance(handler, RunsEvaluator))
        return [Run.of(engine) for engine in dict.fromkeys(engines)]

    @property
    def audience(self) -> list[Listener]:
        """Its listeners and its parent's. Of two that write to one place, the parent's."""
        parent = self.parent
        return list((self.listeners | (parent.listeners if parent else {})).values())

    def evaluation(self) -> Evaluation:
        """For the end of a run. One that was cut short may still have the metrics of the run before."""
        state, was_terminated = self.engine.state, bool(self.engine.should_terminate)
        old = self._metrics_at_start if was_terminated else {}
        metrics = {name: value for name, value in state.metrics.items() if old.get(name) is not value}
        seconds = state.times[Events.COMPLETED.name] or 0.0
        return Evaluation(each_once(metrics, self.engine), seconds, was_terminated)

    def _tell_parent(self, engine: Engine) -> None:
        if (parent := self.parent) is not None:
            for listener in parent.listeners.values():
                listener.validated(self.evaluation())

    def check_handlers_before_training(self) -> None:
        """At each run's first epoch. One that is resumed after its end has none, and needs no check."""
        if not self.engine.has_event_handler(self._check_handlers, Events.EPOCH_STARTED):
            add_in_phase(self.engine, Events.EPOCH_STARTED, self._check_handlers, Phase.CLEAR)

    def _check_handlers(self, engine: Engine) -> None:
        if not self._has_checked_handlers and self.parent is None:
            self._has_checked_handlers = True
            found = (each for run in (self, *self.evaluators) for each in run.handlers)
            for handler in dict.fromkeys(each for each in found if isinstance(each, ChecksBeforeTraining)):
                if handler._wants_check:
                    handler._check_before_training()

    def track_progress(self) -> None:
        """It costs a handler at each step, so only trainers that are saved have it."""
        self._tracker = self._tracker or ProgressTracker(self.engine, lambda: self.is_resuming)

    @property
    def data_tracker(self) -> DataTracker:
        if self._tracker is None:
            raise RuntimeError("Only a trainer that is saved has its data tracked")
        return self._tracker.data

    @property
    def progress(self) -> Progress | None:
        """None if the state was set from outside, and not reached by running."""
        latest = self._tracker and self._tracker.latest
        if latest is None or self.engine.state.iteration - latest.iteration not in (0, 1):
            return None
        return replace(latest, stop=self.stop_reason and astuple(self.stop_reason))

    def finish_resuming(self, progress: Progress) -> None:
        self.is_resuming = False
        if self._tracker is not None:
            self._tracker.latest = replace(progress, data=self._tracker.data.place(self.engine))

    @property
    def stop_reason(self) -> StopReason | None:
        return getattr(self.engine.state, "stop_reason", None)

    @property
    def has_diverged(self) -> bool:
        return self.stop_reason is not None and self.stop_reason.handler == "TerminateOnNan"

    def stop(
        self, reason: StopReason, rank: int, level: int = logging.WARNING, log: logging.Logger = logger
    ) -> None:
        """Every rank calls it at the same step. The weightiest reason stands, and rank 0 logs each."""
        engine, state = self.engine, self.engine.state
        if outweighs(reason, self.stop_reason if engine.should_terminate else None):
            _set_stop_reason(engine, reason)
        if rank == 0:
            message = "%s stops the run at epoch %d, iteration %d: %s"
            with above_progress_bars(sys.stderr):
                log.log(level, message, reason.handler, state.epoch, state.iteration, reason.message)
        engine.terminate()

    def _started(self, engine: Engine) -> None:
        self.starts += 1
        self._has_checked_handlers = False
        self.is_resuming, self.resumed = False, None
        self._metrics_at_start = dict(engine.state.metrics)
        _set_stop_reason(engine, None)
        if (parent := self.parent) is not None:
            self._has_had_parent = parent._has_been_parent = True
            if parent.listeners and not engine.has_event_handler(self._tell_parent, Events.COMPLETED):
                add_in_phase(engine, Events.COMPLETED, self._tell_parent, Phase.MEASURE)


def _set_stop_reason(engine: Engine, reason: StopReason | None) -> None:
    # vars() of an engine or its state would slow every later lookup of their attributes.
    state: Any = engine.state
    state.stop_reason = reason
