"""The key-value server at which the ranks of Horovod's Gloo controller met, as a board."""

import http.client
import os
from concurrent.futures import Future
from contextlib import closing

from ..board import Board, RemoteBoard, TransportError


def open_board(scope: str, size: int) -> RemoteBoard | None:
    """There is none with the MPI controller."""
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ:
        return None
    board: Future[Board] = Future()
    board.set_result(_RendezvousBoard(scope, size))
    return RemoteBoard(board)


class _RendezvousBoard(Board):
    """A topic is a key for each rank, and one that tells whether any is worth reading."""

    def __init__(self, scope: str, size: int) -> None:
        self._address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
        self._port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
        self._scope, self._size = scope, size
        # A large world takes a request for each rank, so a later read asks only for what is new.
        self._latest: tuple[str, dict[int, str]] = "", {}

    def put(self, key: str, text: str) -> None:
        self._request("PUT", key, text.encode(errors="replace"))

    def get(self, key: str) -> str | None:
        return self._request("GET", key)

    def delete(self, key: str) -> None:
        self._request("DELETE", key)

    def post(self, topic: str, rank: int, text: str) -> None:
        self.put(f"{topic}.{rank}", text)
        self.put(topic, "posted")

    def read(self, topic: str) -> dict[int, str]:
        if self.get(topic) is None:
            return {}
        if self._latest[0] != topic:
            self._latest = topic, {}
        texts = self._latest[1]
        for rank in range(self._size):
            if rank not in texts and (text := self.get(f"{topic}.{rank}")) is not None:
                texts[rank] = text
        return texts.copy()

    def withdraw(self, topic: str, rank: int) -> None:
        self.delete(f"{topic}.{rank}")
        self.delete(topic)

    def _request(self, method: str, key: str, body: bytes | None = None) -> str | None:
        try:
            with closing(http.client.HTTPConnection(self._address, self._port, timeout=30)) as connection:
                connection.request(method, f"/{self._scope}/{key}", body)
                response = connection.getresponse()
                return response.read().decode() if response.status == 200 else None
        except (OSError, http.client.HTTPException) as error:
            raise TransportError(f"the job's store is out of reach: {error}") from error
