"""Builds and runs any handler or logger on rank 0 alone."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ignite.distributed import utils as ignite_ranks
from ignite.engine import Engine, Events

from ..common.arguments import check_callable
from ..distributed.discovery import GroupLike, channel_of
from .engine.phases import Phase
from .engine.reporting import add_on_rank_zero
from .engine.run import check_engine

_swap_lock = threading.RLock()


class RankZero:
    """Calls ``factory`` on rank 0 when the engine first starts, and attaches what it returns.

    While that handler is built and whenever it runs, ignite sees a single process, so its hidden
    collectives cannot wait for the other ranks. Handlers that decide for all ranks, such as
    `EarlyStopping`, and anything that calls torch.distributed itself, must not be wrapped.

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
        check_engine("engine", engine)
        is_attached = False

        def attach_once(engine: Engine) -> None:
            nonlocal is_attached
            if not is_attached:
                started = self._adopt(engine, partial(self._build_and_attach, engine, *args, **kwargs))
                is_attached = True
                _fire(engine, Events.STARTED, started)

        add_on_rank_zero(engine, Events.STARTED, attach_once, self._group)

    def close(self) -> None:
        """Closes the handler, if this rank has one and it can be closed."""
        if hasattr(self.handler, "close"):
            with _ignite_alone():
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

    def _adopt(self, engine: Engine, attach: Callable[[], None]) -> list[Any]:
        """Wraps the handlers that ``attach`` adds, and returns those of STARTED."""
        entries = engine._event_handlers
        # A new list, or the engine would walk into the added handlers before they are wrapped.
        entries[Events.STARTED] = list(entries[Events.STARTED])
        before = {id(entry): entry for each in entries.values() for entry in each}
        with _ignite_alone():
            attach()
        added = {}
        for event, each in entries.items():
            added[event] = [(_Alone(new[0], self._group), *new[1:]) for new in each if id(new) not in before]
            entries[event] = [entry for entry in each if id(entry) in before] + added[event]
        return added[Events.STARTED]


class _Alone:
    _phase = Phase.REPORT

    def __init__(self, handler: Callable[..., Any], group: GroupLike) -> None:
        self._handler, self._group = handler, group
        # What ignite looks at when it is asked to find or remove a handler.
        self._parent = getattr(handler, "_parent", lambda: handler)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with channel_of(self._group).guard("RankZero"), _ignite_alone():
            self._handler(*args, **kwargs)


@contextmanager
def _ignite_alone() -> Iterator[None]:
    """ignite's first look at the ranks is a collective. For the time being, it does not look.

    Its view is put back afterwards, so that the user's own ignite metrics still span all ranks.
    """
    view = ignite_ranks.__dict__
    with _swap_lock:
        saved = {name: view[name] for name in ("_model", "_need_to_sync")}
        view.update(_model=view["_SerialModel"](), _need_to_sync=False)
        try:
            yield
        finally:
            view.update(saved)


def _fire(engine: Engine, event: Any, entries: list[Any]) -> None:
    """Fires an event for these handlers only."""
    all_entries, engine._event_handlers[event] = engine._event_handlers[event], list(entries)
    try:
        engine.fire_event(event)
    finally:
        engine._event_handlers[event] = all_entries


def _needs_argument(factory: Callable[..., Any]) -> bool:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return True
    return False
