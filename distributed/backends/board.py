"""The board: texts beside the collectives, by which ranks learn who is missing and where it is."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0
_CLOSING_SECONDS = 0.5


class TransportError(Exception):
    """The connection to some other rank, or to the board, broke."""


class NoBoardError(TransportError):
    """The board is not there yet, or the rank that hosted it has left. A sound job sees both."""


class Board(ABC):
    """A key holds one text, and a topic holds a text for each rank.

    `get` and `read` raise `TransportError` if the board is out of reach. A write is then lost in silence.
    """

    @abstractmethod
    def put(self, key: str, text: str) -> None: ...

    @abstractmethod
    def get(self, key: str) -> str | None: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def post(self, topic: str, rank: int, text: str) -> None: ...

    @abstractmethod
    def read(self, topic: str) -> dict[int, str]: ...

    def withdraw(self, topic: str, rank: int) -> None:
        """For a topic that nobody needs any more. The texts of the other ranks may go with this one's."""
        self.delete(topic)


class MemoryBoard(Board):
    """For ranks that are threads of one process."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}

    def put(self, key: str, text: str) -> None:
        self.entries[key] = text

    def get(self, key: str) -> str | None:
        return self.entries.get(key)

    def delete(self, key: str) -> None:
        self.entries.pop(key, None)

    def post(self, topic: str, rank: int, text: str) -> None:
        self.entries.setdefault(topic, {})[rank] = text

    def read(self, topic: str) -> dict[int, str]:
        return self.entries.get(topic, {}).copy()


class RemoteBoard(Board):
    """Calls a board on another machine from a thread of its own, since such a call can block for good.

    A caller waits two seconds at most, and not at all while an earlier call is overdue. Writes keep their
    order, and still arrive if the board comes back.

    Args:
        board: The real one, once it is open.
        why_not_open: Says what its opening waits for.
    """

    def __init__(
        self, board: Future[Board], why_not_open: Callable[[], TransportError] | None = None
    ) -> None:
        self._board, self._why_not_open = board, why_not_open
        self._calls: queue.SimpleQueue[tuple[Callable[[Board], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        self._overdue: Future[Any] | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="instep-board", daemon=True)
        self._thread.start()

    def put(self, key: str, text: str) -> None:
        self._write(lambda board: board.put(key, text))

    def get(self, key: str) -> str | None:
        return self._read(lambda board: board.get(key))

    def delete(self, key: str) -> None:
        self._write(lambda board: board.delete(key))

    def post(self, topic: str, rank: int, text: str) -> None:
        self._write(lambda board: board.post(topic, rank, text))

    def read(self, topic: str) -> dict[int, str]:
        return self._read(lambda board: board.read(topic))

    def withdraw(self, topic: str, rank: int) -> None:
        self._write(lambda board: board.withdraw(topic, rank))

    def close(self) -> None:
        self._is_closed = True
        self._calls.put(None)
        finish(self._thread)
        # A file store is removed with its last reference, and a later group would find its stale keys.
        self._board, self._why_not_open = closed_future(), None

    def _write(self, call: Callable[[Board], None]) -> None:
        with suppress(TransportError):
            self._result_of(self._submit(call))

    def _read(self, call: Callable[[Board], T]) -> T:
        self._raise_if_overdue()
        return self._result_of(self._submit(call))

    def _submit(self, call: Callable[[Board], T]) -> Future[T]:
        if self._is_closed:
            raise NoBoardError("the group is gone")
        self._calls.put((call, result := Future[T]()))
        return result

    def _result_of(self, result: Future[T]) -> T:
        self._raise_if_overdue()
        if not wait([result], _PATIENCE_SECONDS).done:
            self._overdue = result
            self._raise_if_overdue()
        return result.result()

    def _raise_if_overdue(self) -> None:
        if self._overdue is not None and not self._overdue.done():
            if self._why_not_open is not None and not self._board.done():
                raise self._why_not_open()
            raise TransportError("the job's store does not answer")

    def _serve(self) -> None:
        while request := self._calls.get():
            call, result = request
            try:
                result.set_result(call(self._board.result()))
            except TransportError as error:
                result.set_exception(error)
            except (RuntimeError, OSError) as error:
                result.set_exception(TransportError(f"the job's store is out of reach: {first_line(error)}"))


def closed_future() -> Future[Any]:
    closed: Future[Any] = Future()
    closed.set_exception(NoBoardError("the group is gone"))
    return closed


def finish(thread: threading.Thread) -> None:
    """A thread that comes back from torch's C++ while the interpreter shuts down aborts the process."""
    if thread is not threading.current_thread():
        thread.join(_CLOSING_SECONDS)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
