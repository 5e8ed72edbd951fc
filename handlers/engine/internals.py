"""The one file that touches ignite's private names. tests/test_private_names.py lists them."""

import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import CodeType
from typing import Any

from ignite.distributed import utils as ignite_ranks
from ignite.engine import Engine, Events, State

from ...common.frames import current_frames

Handler = Callable[..., Any]

_view_lock = threading.RLock()


class Wrapper:
    """The base of what is added to an engine in place of a handler. ignite finds and removes it as that."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self._parent = getattr(handler, "__dict__", {}).get("_parent", lambda: handler)
        # The name under which ignite's profilers list it.
        self.__qualname__ = getattr(handler, "__qualname__", type(handler).__name__)


def handlers_of(engine: Engine) -> Iterator[Handler]:
    # By name, since the order of the events depends on which have fired so far.
    for event in sorted(engine._event_handlers, key=str):
        yield from (handler for handler, _, _ in engine._event_handlers[event])


def calls_of(engine: Engine) -> Iterator[Any]:
    """Its handlers, and the arguments that they were added with."""
    for entries in engine._event_handlers.values():
        for handler, args, kwargs in entries:
            yield from (handler, *args, *kwargs.values())


def sort_handlers(engine: Engine, key: Callable[[Handler], int]) -> None:
    # New lists, since the engine may be walking one of the old ones.
    for event, entries in engine._event_handlers.items():
        engine._event_handlers[event] = sorted(entries, key=lambda entry: key(entry[0]))


def sort_rest_of_started(engine: Engine, running: Handler, key: Callable[[Handler], int]) -> None:
    """For a handler of STARTED. Only those that the engine has not reached can still be put in order."""
    walked = engine._event_handlers[Events.STARTED]
    rest = 1 + [engine._compare_handlers(running, entry[0]) for entry in walked].index(True)
    walked[rest:] = sorted(walked[rest:], key=lambda entry: key(entry[0]))


def attach_late(engine: Engine, attach: Callable[[], None], wrap: Callable[[Handler], Handler]) -> Handler:
    """During STARTED: wraps the handlers that ``attach`` adds. Returns what fires STARTED for those alone."""
    entries = engine._event_handlers
    # A new list, or the engine would walk into the added handlers before they are wrapped.
    entries[Events.STARTED] = list(entries[Events.STARTED])
    before = {id(entry): entry for each in entries.values() for entry in each}
    attach()
    added = {}
    for event, each in entries.items():
        added[event] = [(wrap(new[0]), *new[1:]) for new in each if id(new) not in before]
        entries[event] = [entry for entry in each if id(entry) in before] + added[event]

    def fire_started() -> None:
        all_entries, entries[Events.STARTED] = entries[Events.STARTED], list(added[Events.STARTED])
        try:
            engine.fire_event(Events.STARTED)
        finally:
            entries[Events.STARTED] = all_entries

    return fire_started


def fire_wrapped(engine: Engine, event: Any, wrap: Callable[[Handler], Handler]) -> None:
    """Fires an event with its handlers wrapped, this once. They may add and remove handlers meanwhile."""
    entries = engine._event_handlers
    wrapped = [(wrap(handler), handler, rest) for handler, *rest in entries[event]]
    originals = {id(wrapper): handler for wrapper, handler, _ in wrapped}
    entries[event] = [(wrapper, *rest) for wrapper, _, rest in wrapped]
    try:
        engine.fire_event(event)
    finally:
        entries[event] = [(originals.get(id(handler), handler), *rest) for handler, *rest in entries[event]]


def fire_epoch_terminated(engine: Engine, steps: int) -> None:
    """Only the private method passes an argument on."""
    engine._fire_event(Events.TERMINATE_SINGLE_EPOCH, iter_counter=steps)


def profiler_edge(handler: Handler) -> int:
    """ignite's profiler times an event from its first handler (-1) to its last (1). Any other gives 0."""
    if inspect.ismethod(handler) and handler.__qualname__.startswith("BasicTimeProfiler._as_"):
        return -1 if handler.__name__.startswith("_as_first_") else 1
    return 0


def running_engines(thread: int | None = None) -> list[tuple[Engine, bool]]:
    """This thread's or that one's, innermost first. Each with whether it is in a handler, not its step."""
    engines, is_in_handler = [], False
    frame = inspect.currentframe() if thread is None else current_frames().get(thread)
    while frame is not None:
        if frame.f_code is Engine._fire_event.__code__:
            is_in_handler = True
        elif frame.f_code is Engine.run.__code__:
            engines.append((frame.f_locals["self"], is_in_handler))
            is_in_handler = False
        frame = frame.f_back
    return engines


def event_being_fired(engine: Engine) -> Any:
    """Or None. Unlike ``last_event_name``, it is right after a handler has fired an event of its own."""
    return _locals_of(engine, Engine._fire_event.__code__).get("event_name")


def seconds_running(engine: Engine) -> float:
    """Since its present run started, or 0 outside a run."""
    found = _locals_of(engine, Engine._internal_run_as_gen.__code__, Engine._internal_run_legacy.__code__)
    return max(time.time() - found["start_time"], 0.0) if found else 0.0


def _locals_of(engine: Engine, *methods: CodeType) -> dict[str, Any]:
    """Those of this thread's innermost call of one of the engine's methods."""
    frame = inspect.currentframe()
    while frame is not None:
        if any(frame.f_code is method for method in methods) and frame.f_locals["self"] is engine:
            return frame.f_locals
        frame = frame.f_back
    return {}


def around_each_run(engine: Engine, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """No event marks every way out of a run."""

    def inside(run: Callable[[], State]) -> State:
        with context():
            return run()

    engine._internal_run = partial(inside, engine._internal_run)
    engine._internal_run_legacy = partial(inside, engine._internal_run_legacy)


def step_of(engine: Engine) -> Handler:
    return engine._process_function


def length_of(engine: Engine, data: Iterable[Any]) -> int | None:
    return engine._get_data_length(data)


def is_done(engine: Engine) -> bool:
    return engine._is_done(engine.state)


def has_raised(engine: Engine) -> bool:
    """Whether an exception ended its last run, in the middle of some event."""
    return not getattr(engine._internal_run_generator, "gi_running", True)


def forget_position(engine: Engine) -> None:
    """Or else the next run would go on with one that ended early."""
    engine._internal_run_generator = engine._dataloader_iter = engine._init_iter = None


def steps_already_done(engine: Engine) -> int | None:
    """Of the epoch that is starting. None if the engine will work that out from its iteration."""
    return engine._init_iter


def set_steps_already_done(engine: Engine, steps: int) -> None:
    engine._init_iter = steps


def batches_of(engine: Engine) -> Iterator[Any] | None:
    return engine._dataloader_iter


def set_batches(engine: Engine, batches: Iterator[Any] | None) -> None:
    """With None, the engine starts a new pass over its data."""
    engine._dataloader_iter = batches


def winds_its_data_forward(engine: Engine) -> bool:
    """As ignite's DeterministicEngine does."""
    return type(engine)._setup_engine is not Engine._setup_engine


def writes_atomically(ignite_saver: Any) -> bool:
    return ignite_saver._atomic


@contextmanager
def ignite_alone() -> Iterator[None]:
    """ignite's first look at the ranks is a collective. For the time being, it does not look.

    Its view is put back afterwards, so that the user's own ignite metrics still span all ranks.
    """
    with _view_lock:
        view = ignite_ranks._model, ignite_ranks._need_to_sync
        ignite_ranks._model, ignite_ranks._need_to_sync = ignite_ranks._SerialModel(), False
        try:
            yield
        finally:
            ignite_ranks._model, ignite_ranks._need_to_sync = view
