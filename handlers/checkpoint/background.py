"""A background save that is in progress, and when the ranks check whether it has ended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakSet

from ignite.engine import Engine, Events

from ..engine import internals
from ..engine.lockstep import gather_at_event
from ..engine.phases import Phase, add_in_phase
from ..engine.polling import Countdown
from ..engine.run import Run
from .host_copy import Buffers
from .saving import Saving
from .series import Series

_SECONDS_BETWEEN_POLLS = 1.0
_ENDS = Events.TERMINATE, Events.COMPLETED, Events.INTERRUPT


class PendingSave:
    """A save that has begun. ``saved`` is called on all ranks, at the same step, once the checkpoint exists.

    ``earlier`` are those that its thread waits for.
    """

    def __init__(self, saving: Saving, saved: Callable[[], None], earlier: Sequence["PendingSave"]) -> None:
        self.saving, self._saved, self._earlier, self.is_over = saving, saved, list(earlier), False

    def wait(self) -> None:
        while self._earlier:
            self._earlier.pop(0).wait()
        if not self.is_over:
            self.is_over = True
            if self.saving.finish():
                self._saved()

    def wait_alone(self) -> None:
        for each in (*self._earlier, self):
            each.saving.wait_alone()


class Background:
    """One for each `Checkpoint` that saves in the background."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._latest: PendingSave | None = None
        self._polls_after_steps_of: Engine | None = None
        self._countdown = Countdown(_SECONDS_BETWEEN_POLLS)
        self._followed: WeakSet[Engine] = WeakSet()

    @property
    def pending(self) -> PendingSave | None:
        return None if self._latest is None or self._latest.is_over else self._latest

    def follow(self, engine: Engine) -> None:
        """From now on, the end of its run waits for the save."""
        if engine not in self._followed:
            self._followed.add(engine)
            add_in_phase(engine, Events.ITERATION_COMPLETED, self._step_completed, Phase.STOP)
            for event in _ENDS:
                # Before the user's handlers, which may load the best file.
                add_in_phase(engine, event, self._run_ends, Phase.CLEAR)
            internals.around_each_run(engine, lambda: self._running(engine))

    def has_time(self, asking: Engine) -> bool:
        """False if the run is ending, so that a copy of the state would be made for nothing."""
        engine = _enclosing_engine(asking)
        return engine is None or not (engine.should_terminate or internals.event_being_fired(engine) in _ENDS)

    def start(self, pending: PendingSave, asking: Engine) -> None:
        self._latest, self._polls_after_steps_of, series = pending, None, pending.saving.series
        if (engine := _enclosing_engine(asking)) is not None:
            self.follow(engine)
            self._countdown.start(1)
        # Ranks that take different numbers of steps cannot meet at one.
        steps = engine and (engine.state.iteration, engine.state.epoch_length)
        if len(set(series.channel.gather(series.tag, steps))) == 1:
            self._polls_after_steps_of = engine

    def wait(self) -> None:
        # A handler of SAVED_CHECKPOINT may begin another.
        while (pending := self.pending) is not None:
            pending.wait()

    def _step_completed(self, engine: Engine) -> None:
        if (pending := self.pending) is None or self._polls_after_steps_of is not engine:
            return
        # An evaluator's ranks need not take equally many steps.
        if Run.of(engine).is_trainer and self._countdown.tick():
            series, report = pending.saving.series, (self._countdown.proposal(), *pending.saving.progress())
            by_rank = gather_at_event(engine, series.channel, f"the background save of {series.tag}", report)
            strides, parts_done, failed, done = zip(*by_rank, strict=True)
            self._countdown.start(min(strides))
            if all(parts_done) and (any(failed) or all(done)):
                self.wait()

    def _run_ends(self, engine: Engine) -> None:
        if _enclosing_engine(engine) is engine:
            self.wait()

    @contextmanager
    def _running(self, engine: Engine) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if (pending := self.pending) is not None and _enclosing_engine(engine) is engine:
                pending.wait_alone()
            raise


def pending_before(series: Series, trainer: Run, in_background: bool) -> list[PendingSave]:
    """A checkpoint to resume from is committed after the saves in progress, which a resumed run won't repeat.

    Returns those that its thread can wait for, and waits here for the others.
    """
    backgrounds = dict.fromkeys(each for each in trainer.handlers if isinstance(each, Background))
    earlier = []
    for pending in filter(None, [each.pending for each in backgrounds]):
        other = pending.saving.series
        if in_background and other.channel is series.channel and other.writer == series.writer:
            earlier.append(pending)
        elif other.channel is series.channel or other.channel.size == 1 or _is_whole_job(series):
            pending.wait()
    return earlier


def _is_whole_job(series: Series) -> bool:
    return series.channel.size == series.channel.backend.job.size


def _enclosing_engine(asking: Engine) -> Engine | None:
    """The running engine by whose end the save must be over: the trainer, or else the one that asks."""
    running = [engine for engine, _ in internals.running_engines()]
    trainer = Run.of(asking).trainer
    return next((each for each in (trainer and trainer.engine, asking) if each in running), None)
