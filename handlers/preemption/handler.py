"""Saves and stops on all ranks when a scheduler gives notice to any of them."""

import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ignite.engine import Engine, Events

from ...common.arguments import check_callable, check_int
from ...distributed.discovery import GroupLike, channel_of
from ...distributed.errors import JobExit
from ...distributed.exchange.long_work import long_work
from ...distributed.launcher.main_thread import NoMainThreadError
from ..engine import internals
from ..engine.phases import Phase, add_in_phase
from ..engine.polling import StopPoller
from ..engine.run import ChecksBeforeTraining, Run
from ..engine.stopping import logger
from .signals import check_signals, listening
from .stuck import InterruptCount

# A third of what SLURM and Kubernetes leave a job by default.
_SECONDS_UNTIL_LATE = 10.0


class Preemption(ChecksBeforeTraining):
    """Saves a checkpoint and stops all ranks at the same step when any rank receives a signal.

    Schedulers such as SLURM and Kubernetes send SIGTERM shortly before they kill a job. The signal only sets
    a flag, so the step, validation or save in progress is finished, and repeated signals do no harm. The
    ranks then stop within about a second. If the run has not stopped 10 seconds after the signal, the handler
    logs a warning: a validation that outlasts the scheduler's grace period costs the steps since the last
    checkpoint.

    It listens only while ``run`` is running. Before and after, SIGTERM ends the process as usual. The signal
    handler that was installed before is still called, and is put back however the run ends. Only Python's
    default handler of SIGINT is not called, since it would raise in the middle of a step.

    Example:
        >>> trainer = Engine(lambda engine, batch: batch == 3 and signal.raise_signal(signal.SIGTERM))
        >>> Preemption(lambda engine: print("saving step", engine.state.iteration)).attach(trainer)
        >>> trainer.run(range(1, 10)).stop_reason.message
        saving step 3
        'SIGTERM was received on rank 0'

    Args:
        checkpoint: A `Checkpoint`, or any function of the engine. All ranks call it before the run ends.
        signals: One signal or several, each a number or a name such as "SIGUSR1".
        exit_code: A number from 0 to 255, by which a scheduler can tell a preempted job from a finished one.
            ``run`` raises SystemExit with it once all ranks have saved and ended the run. `launch` raises
            that too, and it becomes the exit status of ``instep run``. torchrun and horovodrun take it for a
            failure, and exit with a status of their own. If `TerminateOnNan` or `EarlyStopping` stops the
            run at the same step, ``run`` returns as usual.
        group: The ranks that stop together, by default all.

    Note:
        With SIGINT among ``signals``, Ctrl-C can still end a stuck run. A further SIGINT raises
        KeyboardInterrupt, and saves nothing, if 2 seconds have passed since the earlier one, no step of the
        trainer or of its evaluators has finished since, and no save or resume is running. If a step has
        finished, the 2 seconds start again. Where ranks are threads, all of them must be stuck. Python
        handles no signal while its main thread is blocked in native code, such as an all-reduce.
    """

    logger = logger
    _wants_check = True

    def __init__(
        self,
        checkpoint: Callable[[Engine], Any] | None = None,
        signals: int | str | Iterable[int | str] = signal.SIGTERM,
        *,
        exit_code: int | None = None,
        group: GroupLike = None,
    ) -> None:
        if checkpoint is not None:
            check_callable("checkpoint", checkpoint)
        if exit_code is not None and (exit_code := check_int("exit_code", exit_code, minimum=0)) > 255:
            raise ValueError(f"exit_code must be at most 255, got {exit_code}")
        self._exit_code = exit_code
        self._checkpoint, self._signals, self._group = checkpoint, check_signals(signals), group
        self._received: signal.Signals | None = None
        self._reminder: threading.Timer | None = None
        arguments = "" if exit_code is None else f"exit_code={exit_code}"
        self._poller = StopPoller(self, "Preemption", logging.WARNING, group, arguments)

    def attach(self, engine: Engine) -> None:
        """Attaches the handler to a trainer, which takes equally many steps on each rank. Call it on all."""
        self._poller.attach(engine)
        add_in_phase(engine, Events.TERMINATE, self._save, Phase.SAVE)
        Run.of(engine).check_handlers_before_training()
        # A signal must not be swallowed after an exception.
        internals.around_each_run(engine, partial(self._listening, engine))

    def _check_before_training(self) -> None:
        if isinstance(self._checkpoint, ChecksBeforeTraining):
            self._checkpoint._check_before_training()

    @contextmanager
    def _listening(self, engine: Engine) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._cancel_reminder)
            try:
                stack.enter_context(listening(self._signals, partial(self._receive, InterruptCount(engine))))
            except NoMainThreadError:
                warnings.warn(
                    "Preemption cannot hear signals, because this engine does not run in the main thread. "
                    "Start the ranks with launch() or `instep run`.",
                    stacklevel=5,
                )
            yield
            if exits := self._exit_code is not None and self._has_preempted(engine):
                # A launcher ends all ranks once one has exited, so none may still be in a handler.
                channel_of(self._group).gather("the exit of Preemption", has_deadline=False)
        # A signal that came too late for this run stops the next one.
        if self._poller.has_stopped_run:
            self._received = None
        if exits:
            raise JobExit(self._exit_code)

    def _has_preempted(self, engine: Engine) -> bool:
        reason = Run.of(engine).stop_reason
        return self._poller.has_stopped_run and reason is not None and reason.handler == "Preemption"

    def _receive(self, interrupts: InterruptCount, number: signal.Signals) -> bool:
        if self._received is None:
            self._received = number
            self._reminder = threading.Timer(_SECONDS_UNTIL_LATE, self._say_that_it_is_late, [number])
            self._reminder.daemon = True
            self._reminder.start()
        return number == signal.SIGINT and interrupts.finds_it_stuck()

    def _say_that_it_is_late(self, number: signal.Signals) -> None:
        """From a thread, since the job may be killed before it reaches another event."""
        if not self._poller.has_stopped_run:
            self.logger.warning(
                "Preemption received %s %g s ago, and is still waiting for a validation or for slow steps. "
                "If the job is killed first, the steps since the last checkpoint are lost. Have the "
                "scheduler signal earlier, or save before each validation.",
                number.name,
                _SECONDS_UNTIL_LATE,
            )

    def _cancel_reminder(self) -> None:
        if self._reminder is not None:
            self._reminder.cancel()
            self._reminder = None

    def _cause_to_stop(self) -> str | None:
        return None if self._received is None else f"{self._received.name} was received"

    def _save(self, engine: Engine) -> None:
        if self._checkpoint is not None and self._poller.has_stopped_run and not Run.of(engine).has_diverged:
            with long_work("saving a checkpoint"), channel_of(self._group).guard("Preemption's checkpoint"):
                self._checkpoint(engine)
