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
    """Calls ``factory`` on rank 0 when the engine first starts, and attaches what it returns.

    While that handler is built and whenever it runs, ignite sees a single process, so its hidden
    collectives cannot wait for the other ranks. Handlers that decide for all ranks, such as
    `EarlyStopping`, and anything that calls torch.distributed itself, must not be wrapped.

    Given ``functools.partial(MetricsSaver, metric_details=...)``, every rank notes its images' names for
    MONAI's handler, which then writes a row for each image of all ranks. That takes one exchange an epoch.

    Args:
        factory: Returns the handler, and is called once, however many engines it is attached to.
            A factory that needs an argument is called with each engine, and does the attaching.
        event: For a handler that is a plain callable: the event at which to call it.

    Attributes:
        handler: What the factory returned. None until then, and on the other ranks.
    """

    def __init__(self, factory: Callable[..., Any], *, event: Any = None, group: GroupLike = None) -> None:
        if hasattr(factory, "attach") and not inspect.isclass(factory):
            raise TypeError(f"factory must build the handler, as `lambda: Handler()` does, got {factory!r}")
        check_callable("factory", factory)
        self.handler: Any = None
        self._factory, self._event, self._group = factory, event, group

    def attach(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        """Further arguments go to the handler's own ``attach``."""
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
        _refuse_if_it_meets_other_ranks(owner_of(handler))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with channel_of(self._group).guard("RankZero"), internals.ignite_alone(), alone():
            self._call(*args, **kwargs)


def _refuse_if_it_meets_other_ranks(owner: Any) -> None:
    owner = owner._poller if isinstance(owner, TimeLimit) else owner
    # By its class, since one of ignite's metrics claims to have any attribute.
    kinds = (Checkpoint, EarlyStopping, StopPoller, TerminateOnNan, Validation, SavedWithRun)
    if issubclass(type(owner), kinds) and channel_of(owner._group).size > 1:
        name = owner._name if isinstance(owner, StopPoller) else type(owner).__name__
        raise TypeError(
            f"{name} meets the other ranks, so inside RankZero it would wait for ever. "
            "Attach it on every rank without RankZero, or give it group=local()."
        )


def _needs_argument(factory: Callable[..., Any]) -> bool:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return True
    return False
