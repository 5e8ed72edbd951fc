"""The Gloo communicator that belongs to the exchange alone."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..base import Pending
from ..board import Board, NoBoardError, RemoteBoard, TransportError, closed_future, finish, first_line
from . import network
from .lifeline import PORT_KEY, Lifeline
from .store import Meeting, StoreBoard

# The exchange keeps the deadline itself. Gloo's own would destroy the communicator.
_NEVER = timedelta(days=20)


class Link:
    """The private communicator and the board, both on the job's store. It connects in the background.

    Args:
        devices: Gloo's, if some are known to connect.
        is_wanted: False once the process group is destroyed.
    """

    def __init__(
        self, store: Any, rank: int, size: int, devices: list[Any], is_wanted: Callable[[], bool]
    ) -> None:
        self._rank, self._size, self._is_wanted = rank, size, is_wanted
        self._meeting = Meeting(rank, size, self._must_go_on)
        self._board: Future[Board] = Future()
        self._gloo: Future[Any] = Future()
        self._lifeline, self._pid = Lifeline(), os.getpid()
        self._work: Any = None
        self._buffers: Any = None
        self._is_closed = self._have_all_arrived = False
        self.board = RemoteBoard(self._board, self._why_no_board)
        self._thread = threading.Thread(
            target=self._open, args=(store, devices), name="instep-connect", daemon=True
        )
        self._thread.start()

    @property
    def is_connecting(self) -> bool:
        """All ranks are there, and Gloo is trying to connect them, or has failed to."""
        return self._have_all_arrived and not (self._gloo.done() and self._gloo.exception() is None)

    def _open(self, store: Any, devices: list[Any]) -> None:
        try:
            route = self._open_board(store)
            network.make_room_for_sockets(self._size)
            self._meeting.wait_for_all()
            self._have_all_arrived = True
            self._gloo.set_result(self._connect(devices or network.choose_devices(route.address)))
        except (TransportError, RuntimeError, OSError) as error:
            failure = self._explain(error)
            for result in (self._board, self._gloo):
                if not result.done():
                    result.set_exception(failure)
        else:
            with suppress(RuntimeError):
                self._meeting.leave(network.ROUTE_KEY, PORT_KEY)

    def _explain(self, error: Exception) -> TransportError:
        if isinstance(error, dist.DistNetworkError):
            # The store's host may have left in the middle of a call. Its connections break one by one.
            try:
                self._lifeline.raise_if_broken(within_seconds=1)
            except NoBoardError as has_left:
                return has_left
        return error if isinstance(error, TransportError) else TransportError(first_line(error))

    def _open_board(self, store: Any) -> network.Route:
        connection = network.connect_to_store(store)
        self._lifeline = Lifeline(connection)
        self._meeting.enter(store.clone())
        route = network.Route(connection, self._meeting.store)
        if connection is not None and network.is_store_of_torchrun(connection.getpeername()[1]):
            self._lifeline.close()
        elif self._rank != 0:
            self._lifeline.take_offer(self._meeting.store)
        elif network.is_hosted_here(store):
            self._lifeline.offer(self._meeting.store)
        self._board.set_result(StoreBoard(self._meeting.store, self._lifeline.raise_if_broken))
        return route

    def _connect(self, devices: list[Any]) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._threads, options._timeout = devices, 2, _NEVER
        return gloo(self._meeting.store, self._rank, self._size, options)

    def _must_go_on(self) -> bool:
        if self._is_closed or not self._is_wanted():
            return False
        self._lifeline.raise_if_broken()
        return True

    def _why_no_board(self) -> TransportError:
        if self._meeting.is_store_answering:
            return NoBoardError("rank 0 has not come to its first exchange")
        return TransportError("the job's store does not answer")

    def send_to_each(self, data: np.ndarray) -> Pending:
        """Gathers in one step. Nearly all data has one length, so the buffers are kept."""
        if self._buffers is None or self._buffers[0].shape[1] != len(data):
            arrays = np.empty((2, self._size, len(data)), np.uint8)
            with torch.inference_mode(False):
                self._buffers = arrays[0], arrays[1], torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1])
        received, sent, *tensors = self._buffers
        sent[:] = data
        pending = self.start(lambda gloo: gloo.alltoall_base(*tensors, [], []), received)
        return lambda seconds: None if pending(seconds) is None else received.copy()

    def start(self, operation: Callable[[Any], Any], result: np.ndarray) -> Pending:
        self._work = None

        def pending(seconds: float) -> np.ndarray | None:
            if self._work is None:
                if not self._gloo.done() and not wait([self._gloo], seconds).done:
                    return None
                try:
                    # Gloo's threads cannot write to tensors that were made in inference mode.
                    with torch._C._InferenceMode(False):
                        self._work = operation(self._gloo.result())
                except RuntimeError as error:
                    raise TransportError(first_line(error)) from error
            return result if _finished(self._work, seconds) else None

        return pending

    def close(self) -> None:
        self._is_closed = True
        # A forked child that exits has none of the threads, and shares the sockets.
        if os.getpid() == self._pid:
            finish(self._thread)
            self.board.close()
            self._lifeline.close()
        if self._work is not None and not self._work.is_completed():
            # Gloo's destructor would wait for the unfinished work, and the process would never exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._gloo.result(), self._work)))
        if not self._thread.is_alive():
            self._meeting.forget_store()
            self._board = self._gloo = closed_future()
            self._work = None


def _finished(work: Any, seconds: float) -> bool:
    try:
        return work.wait(timedelta(seconds=max(seconds, 0.001)))
    except RuntimeError:
        if not work.is_completed():
            return False
    try:
        return work.wait()
    except RuntimeError as error:
        raise TransportError(first_line(error)) from error
