"""Saves and stops on all ranks when a scheduler gives notice to any of them."""

import logging
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ignite.engine import Engine, Events

from ...common.arguments import check_callable
from ...distributed.discovery import GroupLike, channel_of
from ...distributed.launcher.main_thread import NoMainThreadError
from ..engine import internals
from ..engine.phases import Phase, add_in_phase
from ..engine.polling import StopPoller
from ..engine.run import Run
from ..engine.stopping import logger
from .signals import check_signals, listening


class Preemption:
    """Stops the run on all ranks, within about a second, when some rank receives a signal.

    It listens only while the engine runs. The signal itself just sets a flag, and is passed on to the
    handler that was there before. Where ranks are threads, `launch` must have started them.

    Args:
        checkpoint: A `Checkpoint`, or any function of the engine. All ranks call it before the run ends.
        signals: One signal or several, each a number or a name such as "SIGUSR1".

    Example:
        >>> trainer = Engine(lambda engine, batch: batch == 3 and signal.raise_signal(signal.SIGTERM))
        >>> Preemption(lambda engine: print("saving step", engine.state.iteration)).attach(trainer)
        >>> trainer.run(range(1, 10)).stop_reason.message
        saving step 3
        'SIGTERM was received on rank 0'
    """

    logger = logger

    def __init__(
        self,
        checkpoint: Callable[[Engine], Any] | None = None,
        signals: int | str | Iterable[int | str] = signal.SIGTERM,
        *,
        group: GroupLike = None,
    ) -> None:
        if checkpoint is not None:
            check_callable("checkpoint", checkpoint)
        self._checkpoint, self._signals, self._group = checkpoint, check_signals(signals), group
        self._received: signal.Signals | None = None
        self._poller = StopPoller(self, "Preemption", logging.WARNING, group)

    def attach(self, engine: Engine) -> None:
        self._poller.attach(engine)
        add_in_phase(engine, Events.TERMINATE, self._save, Phase.SAVE)
        # A signal must not be swallowed after an exception.
        internals.around_each_run(engine, self._listening)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(listening(self._signals, self._receive))
            except NoMainThreadError:
                warnings.warn(
                    "Preemption cannot hear signals, because this engine does not run in the main thread. "
                    "Start the ranks with launch() or `instep run`.",
                    stacklevel=5,
                )
            yield
        # A signal that came too late for this run stops the next one.
        if self._poller.has_stopped_run:
            self._received = None

    def _receive(self, number: signal.Signals) -> None:
        self._received = self._received or number

    def _cause_to_stop(self) -> str | None:
        return None if self._received is None else f"{self._received.name} was received"

    def _save(self, engine: Engine) -> None:
        if self._checkpoint is not None and self._poller.has_stopped_run and not Run.of(engine).has_diverged:
            with channel_of(self._group).guard("Preemption's checkpoint"):
                self._checkpoint(engine)
