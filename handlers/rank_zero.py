"""Builds and runs any handler or logger on rank 0 alone."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ignite.engine import Engine, Events

from ..common.arguments import check_callable
from ..common.protocols import SavedWithRun
from ..distributed.discovery import GroupLike, channel_of
from .checkpoint import Checkpoint
from .early_stopping import EarlyStopping
from .engine import internals, monai_saver
from .engine.phases import Phase, owner_of
from .engine.polling import StopPoller
from .engine.reporting import add_on_rank_zero, alone
from .engine.run import Run
from .evaluation import Validation
from .terminate_on_nan import TerminateOnNan
from .time_limit import TimeLimit


class RankZero:
    """Builds and runs a handler or logger from another library on rank 0 only.

    Use it for ignite's loggers, such as those for TensorBoard, Weights & Biases and MLflow. The first time
    that ignite looks up the ranks, it runs a hidden collective, so one of its handlers that is built under
    ``if rank == 0`` hangs the job. While a wrapped handler is built or runs, ignite sees a single process.
    Its view is put back afterwards, so your own ignite metrics still span all ranks.

    Do not wrap anything that calls a collective itself. instep's metrics, and its handlers that decide for
    all ranks, such as `EarlyStopping`, raise a TypeError here unless they have ``group=local()``.

    Example:
        >>> from ignite.handlers import EpochOutputStore
        >>> trainer = Engine(lambda engine, batch: 2 * batch)
        >>> store = RankZero(lambda: EpochOutputStore())
        >>> store.attach(trainer)
        >>> state = trainer.run(range(3))
        >>> store.handler.data
        [0, 2, 4]

    Args:
        factory: Builds the handler. It is called on rank 0 when the engine first starts, and never on another
            rank. What ``attach(engine, *args)`` then does depends on the factory:

            - If it returns an object with ``attach``, that is ``handler.attach(engine, *args)``. The handler
              is built once, for any number of engines.
            - If it returns a callable and you give ``event``, that is
              ``engine.add_event_handler(event, handler, *args)``.
            - If it needs an argument, that is ``factory(engine, *args)``, which does its own attaching.
              It must attach to that engine only, since handlers that it adds to others are not protected.
              Attach the ``RankZero`` to each engine instead.
        event: The event at which to call a handler that is a plain callable.
        group: The group whose rank 0 runs the handler, by default all ranks.

    Attributes:
        handler: What the factory returned. It is None until then, and on the other ranks.

    Note:
        For MONAI's ``MetricsSaver`` with ``metric_details``, the factory must be
        ``functools.partial(MetricsSaver, ...)``, and every rank must attach it. The ranks then send their
        images' names to rank 0 once an epoch, and the file has a row for each image of all ranks.

        It has not been run with Weights & Biases or MLflow.
    """

    def __init__(self, factory: Callable[..., Any], *, event: Any = None, group: GroupLike = None) -> None:
        if hasattr(factory, "attach") and not inspect.isclass(factory):
            raise TypeError(f"factory must build the handler, as `lambda: Handler()` does, got {factory!r}")
        check_callable("factory", factory)
        self.handler: Any = None
        self._factory, self._event, self._group = factory, event, group

    def attach(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        """Attaches the handler once ``engine`` starts. Further arguments are passed on to the handler."""
        Run.of(engine)
        is_attached = False
        names = None
        if self._event is None:
            names = monai_saver.ImageNames.if_needed(engine, self._factory, self._group)
        wrap = partial(_Alone, group=self._group, names=names)

        def attach_once(engine: Engine) -> None:
            nonlocal is_attached
            if not is_attached:
                attach = partial(self._build_and_attach, engine, *args, **kwargs)
                with internals.ignite_alone():
                    fire_started = internals.attach_late(engine, attach, wrap)
                is_attached = True
                fire_started()

        add_on_rank_zero(engine, Events.STARTED, attach_once, self._group)

    def close(self) -> None:
        """Closes the handler, if this rank has one and it can be closed."""
        if hasattr(self.handler, "close"):
            with internals.ignite_alone():
                self.handler.close()

    def _build_and_attach(self, engine: Engine, /, *args: Any, **kwargs: Any) -> None:
        factory: Any = self._factory
        if _needs_argument(factory):
            self.handler = factory(engine, *args, **kwargs)
            return
        if self.handler is None:
            self.handler = factory()
        if self._event is not None:
            engine.add_event_handler(self._event, self.handler, *args, **kwargs)
        elif hasattr(self.handler, "attach"):
            self.handler.attach(engine, *args, **kwargs)
        else:
            raise TypeError(
                f"The factory returned {self.handler!r}, which has no attach. "
                "If it is a callable, pass event= to RankZero."
            )


class _Alone(internals.Wrapper):
    _phase = Phase.REPORT

    def __init__(
        self, handler: Callable[..., Any], group: GroupLike, names: monai_saver.ImageNames | None
    ) -> None:
        super().__init__(handler)
        self._group = group
        is_saver = monai_saver.is_saver(type(handler))
        self._call = partial(monai_saver.save, handler, names=names) if is_saver else handler
        _refuse_if_it_communicates(owner_of(handler))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with channel_of(self._group).guard("RankZero"), internals.ignite_alone(), alone():
            self._call(*args, **kwargs)


def _refuse_if_it_communicates(owner: Any) -> None:
    owner = owner._poller if isinstance(owner, TimeLimit) else owner
    # By its class, since one of ignite's metrics claims to have any attribute.
    kinds = (Checkpoint, EarlyStopping, StopPoller, TerminateOnNan, Validation, SavedWithRun)
    if issubclass(type(owner), kinds) and channel_of(owner._group).size > 1:
        name = owner._name if isinstance(owner, StopPoller) else type(owner).__name__
        raise TypeError(
            f"{name} communicates with the other ranks, so inside RankZero it would hang. "
            "Attach it on every rank without RankZero, or give it group=local()."
        )


def _needs_argument(factory: Callable[..., Any]) -> bool:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return True
    return False
