"""What one TensorBoard handler logs of one engine, and at which step."""

import operator
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ignite.engine import Engine, Events

from ...common.urls import redacted
from ..engine.outputs import MetricChoice, named, numbers_in
from ..engine.run import Role, Run
from .run_log import RunLog, log_of
from .summaries import Summariser, hyperparameters


class Options(Protocol):
    """The arguments of `TensorBoard`."""

    log_dir: Path | str
    tag: str | None
    metrics: MetricChoice
    output_transform: Callable[[Any], Any] | None
    global_step_transform: Callable[[Engine, Any], int] | None
    state_attributes: list[str]
    optimizer: Any
    hparams: Mapping[str, Any] | None
    class_names: list[str]
    event: Any


class EngineReport:
    def __init__(self, options: Options, run: Run, is_first_engine: bool) -> None:
        self._options, self._run = options, run
        # Where engines share a handler, the arguments that only a trainer needs are for the first.
        self._was_meant_to_train = is_first_engine and bool(options.output_transform or options.optimizer)
        self._summariser = Summariser(options.class_names)
        self._role = Role.UNSTATED
        self._old_metrics: dict[str, Any] = {}
        self._hparams = options.hparams if is_first_engine else None
        self._owes_hparams = True

    @property
    def _log(self) -> RunLog:
        return log_of(self._options.log_dir)

    def before_restore(self, engine: Engine) -> None:
        self._role = self._run.role
        self._old_metrics = dict(engine.state.metrics)
        if self._role is not Role.EVALUATOR:
            self._log.starts[engine] = self._trainer_step
        if self._run.parent is None:
            self._owes_hparams = True

    def after_restore(self, engine: Engine) -> None:
        if engine in self._log.starts:
            start = self._trainer_step(engine)
            self._log.starts[engine] = lambda engine: start
        if self._is_trainer():
            self._write_training(engine, {})

    def at_event(self, engine: Engine) -> None:
        if self._is_trainer():
            self._write_training(engine, self._progress(engine) | self._new_metrics(engine))

    def at_epoch_end(self, engine: Engine) -> None:
        if self._is_trainer():
            self._old_metrics = {}
            if self._options.event != Events.EPOCH_COMPLETED:
                self.at_event(engine)

    def at_end(self, engine: Engine) -> None:
        if self._is_trainer():
            self.at_event(engine)
            self._log.sync()
        else:
            self._write_evaluation(engine)
        self._options.metrics.warn_of_unseen(engine)

    def _is_trainer(self) -> bool:
        if self._role is Role.UNSTATED:
            return self._was_meant_to_train or self._run.shows_training()
        return self._role is Role.TRAINER

    def _write_training(self, trainer: Engine, results: Mapping[str, Any]) -> None:
        step = self._trainer_step(trainer)
        is_guess = self._role is Role.UNSTATED and not (self._was_meant_to_train or self._optimizer(trainer))
        if is_guess and self._log.would_hide_all(trainer):
            warnings.warn(
                "TensorBoard takes this run of one epoch for a new training run, and hides the earlier "
                f"steps in {redacted(self._options.log_dir)}. Run an evaluator with evaluate(), or give a "
                "trainer's TensorBoard its optimizer=.",
                stacklevel=1,
            )
        self._log.follow(trainer, step)
        self._write(self._options.tag or "train", step, results)

    def _write_evaluation(self, engine: Engine) -> None:
        options, parent = self._options, self._run.parent
        trainer = parent and parent.engine
        tag = options.tag or ("evaluation" if trainer is None else "validation")
        if options.global_step_transform is not None:
            step = self._transformed_step(engine, Events.COMPLETED)
        else:
            step = self._log.free_step(f"{tag}/") if trainer is None else trainer.state.iteration
        if trainer is None:
            self._log.starts.pop(engine, None)
        else:
            self._log.follow(trainer, step)
        if not engine.should_terminate:
            self._old_metrics = {}
        taken = self._write(tag, step, self._new_metrics(engine) | self._attributes(engine))
        self._log.sync()
        if taken:
            reason = f"{taken[0]} has a value at step {step}. Give each evaluator a tag of its own."
            self._summariser.leave_out(f"a result of {tag}", reason)

    def _write(self, tag: str, step: int, results: Mapping[str, Any]) -> list[str]:
        if self._hparams and self._owes_hparams:
            self._owes_hparams = False
            self._log.write(step, hyperparameters(self._hparams))
        # metric_names may list a result beside one of its parts.
        by_tag = {value.tag: value for value in self._summariser.values(tag, results)}
        return self._log.write(step, list(by_tag.values()))

    def _trainer_step(self, trainer: Engine) -> int:
        if self._options.global_step_transform is None:
            return trainer.state.iteration
        # Always for the same event, or a chart would mix epochs with iterations.
        return self._transformed_step(trainer, self._options.event)

    def _transformed_step(self, engine: Engine, event: Any) -> int:
        transform: Any = self._options.global_step_transform
        step = transform(engine, event)
        try:
            return operator.index(step)
        except TypeError:
            raise TypeError(f"global_step_transform must return an integer, got {step!r}") from None

    def _progress(self, trainer: Engine) -> dict[str, Any]:
        output, transform = trainer.state.output, self._options.output_transform
        results = dict(
            numbers_in(output) if transform is None or output is None else named(transform(output))
        )
        if (optimizer := self._optimizer(trainer)) is not None:
            rates = [group["lr"] for group in optimizer.param_groups]
            results["lr"] = rates[0] if len(rates) == 1 else {f"group_{i}": r for i, r in enumerate(rates)}
        return results | self._attributes(trainer)

    def _optimizer(self, engine: Engine) -> Any:
        optimizer = self._options.optimizer or getattr(engine, "optimizer", None)
        return optimizer if hasattr(optimizer, "param_groups") else None

    def _attributes(self, engine: Engine) -> dict[str, Any]:
        return {name: getattr(engine.state, name, None) for name in self._options.state_attributes}

    def _new_metrics(self, engine: Engine) -> dict[str, Any]:
        """An epoch's result stays in the state all through the next epoch, to which it does not belong."""
        old, self._old_metrics = self._old_metrics, dict(engine.state.metrics)
        chosen = self._options.metrics.read(engine)
        return {
            name: value for name, value in chosen.items() if old.get(name) is not engine.state.metrics[name]
        }
