"""Lets ranks that are threads use the main thread, the only one that may set signal handlers."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_this_thread = threading.local()


class NoMainThreadError(RuntimeError):
    """This thread was not started by `launch`, so nobody is there to serve it."""


def call_on_main_thread(function: Callable[[], T]) -> T:
    if threading.current_thread() is threading.main_thread():
        return function()
    host: ThreadHost | None = getattr(_this_thread, "host", None)
    if host is None:
        raise NoMainThreadError
    result: Future[T] = Future()
    host.requests.put((function, result))
    return result.result()


class ThreadHost:
    """Starts ranks as threads, and serves their calls while it waits for them."""

    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.running: set[int] = set()

    def start(self, index: int, work: Callable[[], None]) -> None:
        def run() -> None:
            _this_thread.host = self
            try:
                work()
            finally:
                self.running.discard(index)
                self.requests.put(None)

        self.running.add(index)
        # A stuck thread cannot be ended. As a daemon it does not keep the process alive.
        threading.Thread(target=run, name=f"instep-rank-{index}", daemon=True).start()

    def serve(self) -> None:
        """Waits briefly for a call or for a thread's end. Signal handlers run in between."""
        with suppress(queue.Empty):
            if request := self.requests.get(timeout=0.1):
                function, result = request
                try:
                    result.set_result(call_on_main_thread(function))
                except Exception as error:
                    result.set_exception(error)
