"""The save that is in flight, and the moments at which the ranks look whether it has ended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from ignite.engine import Engine, Events

from ...distributed.exchange.channel import Channel
from ..engine import internals
from ..engine.lockstep import gather_at_event
from ..engine.phases import Phase, add_in_phase
from ..engine.polling import Countdown
from ..engine.run import Run
from .host_copy import Buffers
from .saving import Saving

_SECONDS_BETWEEN_LOOKS = 1.0
_ENDS = Events.TERMINATE, Events.COMPLETED, Events.INTERRUPT


class Background:
    """One for each `Checkpoint` that saves in the background."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._in_flight: tuple[Saving, Callable[[], None]] | None = None
        self._looking: tuple[Engine, Channel, str] | None = None
        self._countdown = Countdown(_SECONDS_BETWEEN_LOOKS)
        self._followed: WeakSet[Engine] = WeakSet()

    def follow(self, engine: Engine) -> None:
        """From now on, the end of its run waits for the save."""
        if engine not in self._followed:
            self._followed.add(engine)
            add_in_phase(engine, Events.ITERATION_COMPLETED, self._step_completed, Phase.STOP)
            for event in _ENDS:
                add_in_phase(engine, event, self._run_ends, Phase.SAVE)
            internals.around_each_run(engine, lambda: self._running(engine))

    def has_time(self, asking: Engine) -> bool:
        """False if the run is ending, so that a copy of the state would be made for nothing."""
        engine = _outlasting(asking)
        return engine is None or not (engine.should_terminate or internals.event_being_fired(engine) in _ENDS)

    def start(
        self, saving: Saving, saved: Callable[[], None], asking: Engine, channel: Channel, tag: str
    ) -> None:
        """``saved`` is called on all ranks, at the same step, once the checkpoint exists."""
        self._in_flight, self._looking = (saving, saved), None
        if (engine := _outlasting(asking)) is not None:
            self.follow(engine)
            self._looking = engine, channel, f"the background save of {tag}"
            self._countdown.start(1)

    def wait(self) -> None:
        while self._in_flight is not None:
            (saving, saved), self._in_flight, self._looking = self._in_flight, None, None
            if saving.finish():
                saved()

    def _step_completed(self, engine: Engine) -> None:
        if self._in_flight is None or self._looking is None or self._looking[0] is not engine:
            return
        # An evaluator's ranks need not take equally many steps.
        if Run.of(engine).is_trainer and self._countdown.tick():
            report = (self._countdown.proposal(), *self._in_flight[0].progress())
            strides, parts_done, unfit, done = zip(*gather_at_event(*self._looking, report), strict=True)
            self._countdown.start(min(strides))
            if all(parts_done) and (any(unfit) or all(done)):
                self.wait()

    def _run_ends(self, engine: Engine) -> None:
        if _outlasting(engine) is engine:
            self.wait()

    @contextmanager
    def _running(self, engine: Engine) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._in_flight is not None and _outlasting(engine) is engine:
                self._in_flight[0].wait_alone()
            raise


def _outlasting(asking: Engine) -> Engine | None:
    """The running engine by whose end the save must be over: the trainer, or else the one that asks."""
    running = [engine for engine, _ in internals.running_engines()]
    trainer = Run.of(asking).trainer
    return next((each for each in (trainer and trainer.engine, asking) if each in running), None)
