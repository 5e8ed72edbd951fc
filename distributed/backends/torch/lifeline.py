"""Tells that the rank which hosts the store is leaving, as it may before the others in a sound job.

A call of the store would tell that too, but torch then prints a page of warnings.
"""

import socket
from contextlib import suppress
from typing import Any

from ..board import NoBoardError
from .store import look_up

PORT_KEY = "port of the lifeline"


class Lifeline:
    """An idle connection, which breaks when the host leaves.

    The store's own connections break only once the host's memory is freed, long after it has stopped
    answering. So rank 0, if it is the host, listens on a port that it closes first, and never reads.
    """

    def __init__(self, to_store: socket.socket | None = None) -> None:
        self._connection = to_store
        self._listener: socket.socket | None = None

    def offer(self, meeting_store: Any) -> None:
        if self._connection is not None:
            family, is_ipv6 = self._connection.family, self._connection.family == socket.AF_INET6
            self._listener = socket.create_server(
                ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_ipv6
            )
            meeting_store.set(PORT_KEY, str(self._listener.getsockname()[1]))

    def take_offer(self, meeting_store: Any) -> None:
        if self._connection is not None and (port := look_up(meeting_store, PORT_KEY)):
            # A firewall may let only the store's port through.
            with suppress(OSError):
                better = socket.create_connection((self._connection.getpeername()[0], int(port)), 1)
                self._connection, to_store = better, self._connection
                to_store.close()

    def raise_if_broken(self, within_seconds: float = 0) -> None:
        if (connection := self._connection) is None:
            return
        try:
            connection.settimeout(within_seconds)
            connection.recv(1)
        except (BlockingIOError, TimeoutError):
            return
        except OSError:
            pass
        raise NoBoardError("the process that hosted the job's store has ended")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        for each in filter(None, (self._listener, connection)):
            # A forked worker has a copy, which would keep it open.
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
