"""The processes of one job, as their parent sees them."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from ..settings import deadline_seconds
from .outcomes import Outcomes
from .pickling import dump_call
from .registry import launcher_for
from .worker import Order, serve

_EXIT_SECONDS_AFTER_FAULT = 2.0


class _Worker(NamedTuple):
    process: Any
    connection: Connection
    own_environ: Mapping[str, str]
    sender: ThreadPoolExecutor

    def send(self, message: object) -> None:
        """In the background, since a worker that is stuck would block a long message for ever."""
        self.sender.submit(_send_quietly, self.connection, message)


class Job:
    """Starts the ranks, runs any number of calls on them, and leaves no process behind."""

    def __init__(
        self, backend: str, nprocs: int, environ: Mapping[str, str] | None = None, start_method: str = "spawn"
    ) -> None:
        self.is_reusable = True
        self._nprocs = nprocs
        self._workers: list[_Worker] = []
        self._meeting_place = ExitStack()
        context: Any = multiprocessing.get_context(start_method)
        try:
            for own in self._meeting_place.enter_context(launcher_for(backend).environments(nprocs)):
                own = {**(environ or {}), **own}
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(theirs, backend, os.environ | own))
                process.start()
                theirs.close()
                self._workers.append(_Worker(process, ours, own, ThreadPoolExecutor(1)))
        except BaseException:
            self.kill()
            raise

    def run(self, call: Callable[[], Any], timeout: float | None = None) -> list[Any]:
        """Returns the results by rank. Raises TimeoutError if they take longer than ``timeout``."""
        pickled = dump_call(call)
        end = None if timeout is None else time.monotonic() + timeout
        self.is_reusable = False
        for worker in self._workers:
            worker.send(Order(pickled, os.environ | worker.own_environ, sys.path, os.getcwd()))

        outcomes = Outcomes(self._nprocs)
        alive = dict(enumerate(self._workers))
        while alive and not outcomes.are_complete():
            if end is not None and time.monotonic() > end:
                raise TimeoutError
            wait([worker.connection for worker in alive.values()], 0.1)
            for index, (process, connection, *_) in list(alive.items()):
                has_ended = process.exitcode is not None
                with suppress(EOFError, OSError):
                    while connection.poll():
                        outcomes.add(pickle.loads(connection.recv_bytes()))
                if has_ended:
                    del alive[index]
                    outcomes.add_death(self._describe_exit(index, process.exitcode))
        self.is_reusable = outcomes.are_reusable()
        return outcomes.results()

    def signal(self, number: int) -> None:
        for worker in self._workers:
            if worker.process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(worker.process.pid, number)

    def close(self) -> None:
        """Lets the processes run their exit handlers. After a fault it does not wait long for that."""
        try:
            for worker in self._workers:
                worker.send("leave" if self.is_reusable else "exit")
            end = time.monotonic() + (deadline_seconds() if self.is_reusable else _EXIT_SECONDS_AFTER_FAULT)
            while time.monotonic() < end and any(worker.process.exitcode is None for worker in self._workers):
                time.sleep(0.02)
        finally:
            self.kill()

    def kill(self) -> None:
        for process, *_ in self._workers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            # It may not have made its process group yet.
            process.kill()
        for process, connection, _, sender in self._workers:
            process.join()
            sender.shutdown()
            connection.close()
        self._workers.clear()
        self._meeting_place.close()

    def _describe_exit(self, index: int, exitcode: int) -> str:
        who = f"Rank {index}" if len(self._workers) == self._nprocs else "A process that held several ranks"
        if exitcode < 0:
            return f"{who} was killed by {_name_of_signal(-exitcode)}"
        return f"{who} exited with status {exitcode}"


def _name_of_signal(number: int) -> str:
    """Most real-time signals have no name."""
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def _send_quietly(connection: Connection, message: object) -> None:
    """A worker that has died is reported by the loop that watches it."""
    with suppress(OSError):
        connection.send(message)
