"""What one TextLog says of one engine, and in which order."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine, Events
from torch.optim import Optimizer

from ...common.urls import redacted
from ...distributed.discovery import GroupLike, channel_of
from ...distributed.errors import JobExit, describe_error, shortened
from ..engine import internals
from ..engine.listeners import BestFile, Evaluation
from ..engine.outputs import known_to_this_rank
from ..engine.references import reachable
from ..engine.results import each_once
from ..engine.run import Role, Run
from ..engine.text import label, printable, rounded
from .destination import Destination
from .epoch import Epoch
from .layout import duration, lay_out

_LONGEST_ERROR = 400
_MOST_RATES = 4


class EngineReport:
    """The methods that take the engine are for rank 0."""

    def __init__(self, run: Run, destination: Destination, group: GroupLike) -> None:
        self._run, self._destination, self._group = run, destination, group
        self._role = Role.UNSTATED
        self._started_at = time.monotonic()
        self._epoch: Epoch | None = None
        self._rates: list[float] = []
        self._optimizers: list[Any] | None = None
        # An event's own line is known last, but belongs above those of the validations and saves in it.
        self._held: list[str] | None = None
        self._validated_at, self._validations = (0, 0, 0), 0
        self._was_terminated = self._has_ended = False

    def before_start(self, engine: Engine) -> None:
        self._role, self._started_at, self._held = self._run.role, time.monotonic(), []
        self._epoch = self._optimizers = None
        self._was_terminated = self._has_ended = False

    def after_start(self, engine: Engine) -> None:
        if (resumed := self._run.resumed) is not None:
            self._release(
                f"Resumed at {_at(resumed.epoch, resumed.iteration)}, from {redacted(resumed.path)}"
            )
        elif engine.state.iteration and self._role is not Role.EVALUATOR:
            self._release(f"Resumed at {self._position}")
        else:
            self._release()

    def epoch_started(self, engine: Engine) -> None:
        self._epoch = None if self._role is Role.EVALUATOR else Epoch(engine.state.epoch)

    def step_completed(self, engine: Engine) -> None:
        if self._epoch is not None:
            self._epoch.add_step(engine.state.output)

    def before_epoch_end(self, engine: Engine) -> None:
        if self._epoch is not None:
            self._epoch.end()
            # Before a scheduler sets those of the next epoch.
            self._rates, self._held = self._learning_rates(engine), []

    def after_epoch_end(self, engine: Engine) -> None:
        self._release(*self._epoch_lines(engine, "", engine.state.metrics))

    def end_unfinished_epoch(self, engine: Engine) -> None:
        if self._epoch is not None and self._epoch.steps:
            self.before_epoch_end(engine)
            # The metrics in the state may be those of the epoch before.
            self._release(*self._epoch_lines(engine, ", unfinished", {}))

    def terminated(self, engine: Engine) -> None:
        self._was_terminated = True
        if engine.should_terminate == "skip_completed":
            self.completed(engine)

    def results_are_in(self, engine: Engine) -> None:
        if not self._is_trainer():
            parent = self._run.parent
            title = "Evaluation" if parent is None else f"Validation at {_position_of(parent)}"
            self._say_results(title, self._run.evaluation())

    def completed(self, engine: Engine) -> None:
        reason, state = self._run.stop_reason, engine.state
        if reason is not None:
            self._end(f"Stopped by {reason.handler}", reason.message)
        elif self._was_terminated and state.iteration != state.max_iters:
            self._end("Stopped by terminate()")
        elif self._is_trainer():
            self._end("Finished")
        self._has_ended = True

    @contextmanager
    def running(self) -> Iterator[None]:
        """A handler of EXCEPTION_RAISED would keep the engine from raising."""
        try:
            yield
        except JobExit:
            raise
        except BaseException as error:
            if self._held is not None:
                self._release(*self._epoch_lines(self._run.engine, "", {}))
            text = " ".join(shortened(redacted(describe_error(error))).split())
            self._end("Failed", label([text], _LONGEST_ERROR))
            raise
        if self._run.engine.last_event_name is Events.INTERRUPT:
            self._end("Paused by interrupt()")
        elif not self._has_ended:
            self._end("Failed", "a handler of EXCEPTION_RAISED took the error")

    def validated(self, evaluation: Evaluation) -> None:
        if not self._speaks():
            return
        if self._epoch is not None:
            self._epoch.leave_out(evaluation.seconds)
        state = self._run.engine.state
        now = self._run.starts, state.epoch, state.iteration
        self._validations = self._validations + 1 if now == self._validated_at else 1
        self._validated_at = now
        title = "Validation" if self._validations == 1 else f"Validation {self._validations}"
        self._say_results(f"{title} at {self._position}", evaluation)

    def saved_best(self, best: BestFile) -> None:
        at = "" if best.position is None else f" at {_at(*best.position)}"
        score = f"{best.score_name or 'score'} {rounded(best.score)}"
        self._say(f"New best{at}: {score}, saved as {redacted(best.path)}")

    @property
    def _position(self) -> str:
        return _position_of(self._run)

    def _is_trainer(self) -> bool:
        if self._role is Role.UNSTATED:
            # With no results to tell, an epoch's line is true of either.
            return self._run.shows_training() or not self._run.engine.state.metrics
        return self._role is Role.TRAINER

    def _epoch_lines(self, engine: Engine, note: str, metrics: dict[str, Any]) -> list[str]:
        epoch, self._epoch, state = self._epoch, None, engine.state
        if epoch is None or not self._is_trainer():
            return []
        results = known_to_this_rank(each_once(metrics, engine))
        whose = " (rank 0)" if channel_of(self._group).size > 1 else ""
        # A metric of that name, such as a RunningAverage, covers all ranks.
        means = [
            f"{name} {rounded(mean)}{whose}" for name, mean in epoch.means.items() if name not in results
        ]
        rates = [f"lr {_spelled(self._rates)}"] if self._rates else []
        pace = f"{epoch.steps} step{'s' * (epoch.steps != 1)} in {duration(epoch.seconds)}"
        if epoch.steps and epoch.seconds:
            pace += f" ({rounded(epoch.steps / epoch.seconds)}/s)"
        title = f"Epoch {epoch.number}/{state.max_epochs}" if state.max_epochs else f"Epoch {epoch.number}"
        return lay_out(title + note, results, means, [*rates, pace if epoch.steps else "no steps left"])

    def _learning_rates(self, engine: Engine) -> list[float]:
        if self._optimizers is None:
            roots = [("the step", internals.step_of(engine)), ("", getattr(engine, "optimizer", None))]
            self._optimizers = [each for _, each in reachable(roots, Optimizer)]
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return list(dict.fromkeys(float(group["lr"]) for group in groups if group.get("lr") is not None))

    def _say_results(self, title: str, evaluation: Evaluation) -> None:
        results = known_to_this_rank(evaluation.metrics)
        title += ", unfinished" * evaluation.was_terminated
        self._say(*lay_out(title, results, after=[] if results else ["no results"]))

    def _end(self, how: str, why: str = "") -> None:
        self._release()
        elapsed = duration(time.monotonic() - self._started_at)
        self._say(f"{how} at {self._position}, after {elapsed}{': ' * bool(why)}{why}")

    def _say(self, *lines: str) -> None:
        if self._held is not None:
            self._held += lines
        elif lines and self._speaks():
            self._destination.write([printable(line) for line in lines])

    def _release(self, *first: str) -> None:
        held, self._held = self._held or [], None
        self._say(*first, *held)

    def _speaks(self) -> bool:
        """Not for an evaluator whose trainer is logged to the same place."""
        return channel_of(self._group).rank == 0 and self in self._run.audience


def _position_of(run: Run) -> str:
    return _at(run.engine.state.epoch, run.engine.state.iteration)


def _at(epoch: int, iteration: int) -> str:
    return f"epoch {epoch}, iteration {iteration}"


def _spelled(rates: list[float]) -> str:
    if len(rates) > _MOST_RATES:
        return f"{min(rates):.4g} to {max(rates):.4g}"
    return "/".join(f"{rate:.4g}" for rate in rates)
