"""One progress bar for the whole job."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ignite.engine import Engine, Events

from ...common.optional import require
from ...distributed.discovery import GroupLike, resolve
from ..engine.phases import Phase
from ..engine.reporting import add_on_rank_zero
from ..engine.run import Run
from .readout import Readout

_FORMAT = "{desc}[{n_fmt}/{total_fmt}] {percentage:3.0f}%|{bar}{postfix} [{elapsed}<{remaining}]"
_FORMAT_WITHOUT_TOTAL = "{desc}[{n_fmt}/?]{postfix} [{elapsed}]"
_ITERATION_EVENTS = [Events.ITERATION_STARTED, Events.ITERATION_COMPLETED]
_EPOCH_EVENTS = [Events.EPOCH_STARTED, Events.EPOCH_COMPLETED]
_ORDER = [Events.STARTED, Events.EPOCH_STARTED, *_ITERATION_EVENTS, Events.EPOCH_COMPLETED, Events.COMPLETED]


class ProgressBar:
    """Shows one tqdm progress bar for the whole job, on rank 0.

    It needs ``pip install tqdm``, and takes the arguments of ignite's handler. Where the output goes to a
    file or a pipe, as in a job's log, no bar is drawn. As a context manager it closes its bars at the end.

    Example:
        >>> trainer = Engine(lambda engine, batch: 1 / engine.state.iteration)
        >>> ProgressBar().attach(trainer)
        >>> state = trainer.run(range(100), max_epochs=2)

    Args:
        persist: Leave each finished bar on the screen. A file or a pipe gets one plain line for each instead.
        bar_format: The layout of the bar, as for tqdm.
        group: The group whose rank 0 draws the bar, by default all ranks.
        tqdm_kwargs: Further arguments for tqdm. ``disable=False`` draws the bar wherever the output goes,
            which helps under a launcher that pipes its workers' output. So does a ``file=`` of your own,
            unless ``persist`` is set.

    Note:
        After an exception the bar stays open until the next run or `close`. The handler has not been run in
        a notebook.
    """

    def __init__(
        self,
        persist: bool = False,
        bar_format: str | None = _FORMAT,
        *,
        group: GroupLike = None,
        **tqdm_kwargs: Any,
    ) -> None:
        self.pbar_cls = require("tqdm.auto", feature="ProgressBar", install="pip install tqdm").tqdm
        self.persist, self.bar_format, self.tqdm_kwargs = persist, bar_format, tqdm_kwargs
        self.pbar: Any = None
        self._group = group
        self._bars: list[_Bar] = []

    def attach(
        self,
        engine: Engine,
        metric_names: str | Sequence[str] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        event_name: Any = Events.ITERATION_COMPLETED,
        closing_event_name: Any = Events.EPOCH_COMPLETED,
        state_attributes: Sequence[str] | None = None,
    ) -> None:
        """Adds a bar for ``engine``.

        The bar shows rank 0's loss, unless you give ``metric_names``, ``output_transform`` or
        ``state_attributes``. Of an `Interval` it shows the value. It leaves out matrices, curves and results
        with more than 10 slices.

        Args:
            engine: A trainer or an evaluator.
            metric_names: The metrics to show: "all", or a list of names.
            output_transform: Turns the step's output into a value, or a dict of values, to show.
            event_name: The event at which the bar moves.
            closing_event_name: The event at which the bar ends.
            state_attributes: Attributes of ``engine.state`` to show.
        """
        Run.of(engine)
        for event in (event_name, closing_event_name):
            if getattr(event, "name", None) not in [each.name for each in _ORDER]:
                raise ValueError(f"The events must be among {[each.name for each in _ORDER]}, got {event!r}")
        if closing_event_name.filter is not None:
            raise ValueError(f"closing_event_name must have no filter, got {closing_event_name}")
        if _ORDER.index(event_name) >= _ORDER.index(closing_event_name):
            raise ValueError(f"{event_name.name} must come before the closing {closing_event_name.name}")

        bar = _Bar(
            self, Readout(metric_names, output_transform, state_attributes), event_name, closing_event_name
        )
        self._bars.append(bar)
        # A run that raised has left its bar open.
        add_on_rank_zero(engine, Events.STARTED, bar.close, self._group, Phase.CLEAR)
        add_on_rank_zero(engine, event_name, bar.move, self._group)
        add_on_rank_zero(engine, closing_event_name | Events.TERMINATE, bar.finish, self._group)

    def log_message(self, message: str) -> None:
        """Prints a line above the bar, on rank 0."""
        if resolve(self._group).rank == 0:
            self.pbar_cls.write(message, file=self.tqdm_kwargs.get("file"))

    def close(self) -> None:
        """Closes any bar that is still open."""
        for bar in self._bars:
            bar.close()

    def _draws_into_file(self) -> bool:
        """One that the user opened for the bar gets it, unless it gets the plain lines of ``persist``."""
        file = self.tqdm_kwargs.get("file")
        return not self.persist and all(file is not each for each in (None, sys.stdout, sys.stderr))

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Bar:
    """The bar of one engine."""

    def __init__(self, owner: ProgressBar, readout: Readout, event: Any, closing_event: Any) -> None:
        self._owner, self._readout = owner, readout
        self._event, self._closing_event = event, closing_event
        self._tqdm: Any = None
        self._title = ""
        self._opened_at = self._drawn_at = 0.0

    def move(self, engine: Engine) -> None:
        done, total = self._progress(engine)
        if self._tqdm is None:
            self._open(engine)
        elif self._tqdm.disable:
            return
        elif done == total:
            # Validation may come next, and the bar should not stand short of its end all that time.
            self._tqdm.n = done
            self._tqdm.set_postfix(self._readout.read(engine))
        # Reading a tensor waits for its device, so it is done only as often as the bar is drawn.
        elif time.monotonic() - self._drawn_at >= self._tqdm.mininterval:
            self._drawn_at = time.monotonic()
            self._tqdm.set_postfix(self._readout.read(engine), refresh=False)
            self._tqdm.update(done - self._tqdm.n)

    def finish(self, engine: Engine) -> None:
        if self._tqdm is None:
            return
        owner, bar = self._owner, self._tqdm
        done, total = self._progress(engine)
        if owner.persist and not bar.disable:
            bar.n, bar.total = done, total
            bar.set_postfix(self._readout.read(engine), refresh=False)
        elif owner.persist and owner.tqdm_kwargs.get("disable") is None:
            line = _plain_line(self._title, done, total, self._readout.read(engine))
            elapsed = owner.pbar_cls.format_interval(time.monotonic() - self._opened_at)
            print(f"{line} [{elapsed}]", file=owner.tqdm_kwargs.get("file") or sys.stderr, flush=True)
        self.close()
        self._readout.metrics.warn_of_unseen(engine)

    def close(self, engine: Engine | None = None) -> None:
        if self._tqdm is not None:
            self._tqdm.close()
            if self._owner.pbar is self._tqdm:
                self._owner.pbar = None
            self._tqdm = None

    def _open(self, engine: Engine) -> None:
        owner, (done, total) = self._owner, self._progress(engine)
        self._title = self._title_for(engine)
        self._opened_at = self._drawn_at = time.monotonic()
        bar_format = (
            _FORMAT_WITHOUT_TOTAL if total is None and owner.bar_format == _FORMAT else owner.bar_format
        )
        options = {
            "disable": False if owner._draws_into_file() else None,
            "miniters": 1,
            "total": total,
            "leave": owner.persist,
            **owner.tqdm_kwargs,
        }
        options |= {"desc": f"{self._title}: ", "initial": done, "bar_format": bar_format}
        self._tqdm = owner.pbar = owner.pbar_cls(**options)
        if not self._tqdm.disable:
            self._tqdm.set_postfix(self._readout.read(engine))

    def _title_for(self, engine: Engine) -> str:
        state, title = engine.state, self._owner.tqdm_kwargs.get("desc")
        if Run.of(engine).parent is not None:
            return title or "Validation"
        if state.max_epochs == 1:
            return title or "Iteration"
        if self._closing_event not in _EPOCH_EVENTS:
            return title or ("Epoch" if self._event in _EPOCH_EVENTS else "Iteration")
        return f"{title or 'Epoch'} [{state.epoch}/{state.max_epochs or '?'}]"

    def _progress(self, engine: Engine) -> tuple[int, int | None]:
        """How much is done, and of how much, if that is known."""
        state, length = engine.state, engine.state.epoch_length
        if self._event in _EPOCH_EVENTS:
            return state.epoch, state.max_epochs
        if self._event not in _ITERATION_EVENTS:
            return 1, 1
        if self._closing_event == Events.COMPLETED:
            return state.iteration, state.max_iters or (length and length * (state.max_epochs or 1))
        return (state.iteration - 1) % length + 1 if length else state.iteration, length


def _plain_line(title: str, done: int, total: int | None, values: Mapping[str, Any]) -> str:
    shown = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
    )
    return ", ".join([f"{title}: [{done}/{total or '?'}]", *shown])
