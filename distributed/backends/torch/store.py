"""A torch store as a place to meet and as a board. Any call of it may block for good."""

import json
import math
import secrets
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..board import Board, NoBoardError

_ABSENT = "\0"
_LONGEST_PAUSE_SECONDS = 0.4
_SILENCE_SECONDS = 2.0


def look_up(store: Any, key: str) -> str | None:
    """``get`` would block if the key is absent, or is deleted after a ``check``."""
    text = store.compare_set(key, _ABSENT, _ABSENT).decode()
    return None if text == _ABSENT else text


class Meeting:
    """The ranks find each other on a store that may hold the keys of earlier attempts.

    No count of restarts is the same on all hosts, so rank 0 draws a token, under which all later keys go.
    Each other rank takes a ticket, and believes a token only if it was written after that.

    Attributes:
        store: The keys under the token, once this rank has it.
    """

    def __init__(self, rank: int, size: int, is_wanted: Callable[[], bool] = lambda: True) -> None:
        self._rank, self._size, self._is_wanted = rank, size, is_wanted
        self._token, self._tickets_seen, self._present = secrets.token_hex(8), 0, {rank}
        self.store: Any = None
        self._lobby: Any = None
        self._heard_at = -math.inf

    def enter(self, store: Any) -> None:
        """Waits for rank 0."""
        self._lobby = dist.PrefixStore("instep", store)
        ticket = self._lobby.add("tickets", 1)

        def has_token() -> bool:
            newest_ticket, _, self._token = (look_up(self._lobby, "token") or "0").partition(" ")
            return int(newest_ticket) >= ticket

        if self._rank != 0:
            self._poll(has_token)
        self.store = dist.PrefixStore(self._token, self._lobby)

    def wait_for_all(self) -> None:
        self.store.append("present", f"{self._rank} ")
        self._poll(self._admit if self._rank == 0 else lambda: look_up(self.store, "complete") is not None)

    def leave(self, *keys: str) -> None:
        """The last rank to leave deletes the meeting's keys, and these."""
        if self.store.add("left", 1) == self._size:
            for key in ("present", "complete", "left", *keys):
                self.store.delete_key(key)

    def forget_store(self) -> None:
        self.store = self._lobby = None

    @property
    def is_store_answering(self) -> bool:
        """While this rank waits for others."""
        return time.monotonic() - self._heard_at < _SILENCE_SECONDS

    @property
    def missing(self) -> set[int]:
        """Only rank 0 knows."""
        return set(range(self._size)) - self._present

    def _admit(self) -> bool:
        if (tickets := int(self._lobby.get("tickets"))) != self._tickets_seen:
            self._tickets_seen = tickets
            self._lobby.set("token", f"{tickets} {self._token}")
        self._present = set(map(int, self.store.get("present").split()))
        if is_complete := len(self._present) == self._size:
            self.store.set("complete", "yes")
        return is_complete

    def _poll(self, is_done: Callable[[], bool]) -> None:
        start = time.monotonic()
        while self._is_wanted():
            if is_done():
                return
            self._heard_at = time.monotonic()
            time.sleep(min(0.001 + (self._heard_at - start) / 20, _LONGEST_PAUSE_SECONDS))
        raise NoBoardError("the group is gone")


class StoreBoard(Board):
    """``check_host`` raises if the store is known to be gone."""

    def __init__(self, store: Any, check_host: Callable[[], None]) -> None:
        self._unchecked_store, self._check_host = store, check_host

    def put(self, key: str, text: str) -> None:
        self._store.set(key, text)

    def get(self, key: str) -> str | None:
        return look_up(self._store, key)

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def post(self, topic: str, rank: int, text: str) -> None:
        self._store.append(topic, json.dumps([rank, text]) + "\n")

    def read(self, topic: str) -> dict[int, str]:
        return dict(map(json.loads, (self.get(topic) or "").splitlines()))

    @property
    def _store(self) -> Any:
        self._check_host()
        return self._unchecked_store
