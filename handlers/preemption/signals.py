"""Lets any number of ranks in one process hear a signal, beside the handler that was there before."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

from ...distributed.launcher.main_thread import call_on_main_thread

Listener = Callable[[signal.Signals], bool]
"""Returns whether its run is stuck, and should be ended by a KeyboardInterrupt."""


def check_signals(signals: Any) -> tuple[signal.Signals, ...]:
    """Takes one signal or several, each a number or a name such as "SIGTERM"."""
    several = signals if isinstance(signals, Iterable) and not isinstance(signals, str) else [signals]
    checked = tuple(dict.fromkeys(map(_check_signal, several)))
    if not checked:
        raise ValueError("signals must hold at least one signal, such as 'SIGTERM'")
    return checked


def _check_signal(value: Any) -> signal.Signals:
    known = signal.Signals.__members__
    number = known.get(value) if isinstance(value, str) else value
    if not isinstance(number, int) or isinstance(number, bool) or number not in known.values():
        raise ValueError(f"A signal must be a number or a name such as 'SIGTERM', got {value!r}")
    number = signal.Signals(number)
    if number.name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"{number.name} cannot be caught. Use the signal that comes before it.")
    return number


@contextmanager
def listening(numbers: Iterable[signal.Signals], listener: Listener) -> Iterator[None]:
    """Raises NoMainThreadError in a thread that cannot reach the main one."""
    with ExitStack() as stack:
        for number in numbers:
            relay = call_on_main_thread(partial(_Relay.join, number, listener))
            stack.callback(call_on_main_thread, partial(relay.leave, listener))
        yield


class _Relay:
    """The process's handler of one signal. Only the main thread touches it, so it needs no lock."""

    def __init__(self, number: signal.Signals) -> None:
        self._number, self._pid = number, os.getpid()
        self._listeners: list[Listener] = []
        # None stands for a handler that was set from C, which Python cannot put back.
        self._earlier = signal.getsignal(number) or signal.SIG_DFL

    @staticmethod
    def join(number: signal.Signals, listener: Listener) -> "_Relay":
        relay = signal.getsignal(number)
        if not (isinstance(relay, _Relay) and relay._is_active()):
            relay = _Relay(number)
        relay._listeners.append(listener)
        signal.signal(number, relay)
        return relay

    def leave(self, listener: Listener) -> None:
        # A handler that was set after this one stays.
        if len(self._listeners) == 1 and signal.getsignal(self._number) is self:
            signal.signal(self._number, self._earlier)
        self._listeners.remove(listener)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_active():
            are_stuck = [listener(self._number) for listener in self._listeners]
            # Python's own handler of Ctrl-C would raise in the middle of a step.
            if callable(self._earlier) and self._earlier is not signal.default_int_handler:
                self._earlier(number, frame)
            # It ends all ranks of this process, so one that merely waits for another is not enough.
            if all(are_stuck):
                raise KeyboardInterrupt
        elif callable(self._earlier):
            self._earlier(number, frame)
        elif signal.getsignal(number) is self:
            signal.signal(number, self._earlier)
            signal.raise_signal(number)

    def _is_active(self) -> bool:
        """A forked child inherits the handler, and must still end when its parent tells it to."""
        return bool(self._listeners) and os.getpid() == self._pid
