"""The exchange: the one way in which instep's ranks talk.

Round one gathers a frame of fixed size from each rank: digests of the tag and of its assumptions, a
status, a length and the payload if it fits. Equal sizes keep Gloo from aborting and XLA from compiling
again, whatever the ranks are up to. Later rounds start only once all ranks have seen that they agree.
"""

import hashlib
import struct
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from ..backends.base import Backend, Pending
from ..backends.board import TransportError
from ..backends.waits import JOB
from ..errors import MismatchError, OutOfStepError, RankFailedError, describe_error, table_by_rank
from . import assumptions, wire
from .tables import Offer, Tables, add_offers
from .waiting import POLL_SECONDS, Waiting, failure_error
from .watchdog import Watchdog, watchdog_of

_HEADER = struct.Struct("<16s8sI?Q")
_ANNOUNCE_SECONDS = 2.0
# The payload of a merge starts with the number of its parts instead.
_SHORT_CUT = b"\xff"


class Channel:
    """One rank's end of a group's private channel."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.rank, self.size = backend.rank, backend.size
        self.broken_by: str | None = None
        # Every rank receives every frame, so frames are smaller in large worlds.
        self._frame_bytes = 4096 if self.size <= 256 else 512
        self._room = self._frame_bytes - _HEADER.size
        self._exchanges = 0
        self.assumptions = assumptions.Assumptions(backend)
        # Those of the exchange under way.
        self._claims: assumptions.Claims = {}
        self._conflicts: assumptions.Conflicts = {}
        # After a failure a rank moves on without the others. It still owes them that round's frame.
        self._owed: deque[np.ndarray] = deque()
        self._in_flight: Pending | None = None
        self._polled_at = 0.0
        self._watchdog: Watchdog | None = None
        # Those whose texts are still on the board.
        self._unfinished: list[Waiting] = []

    def gather(self, tag: str, value: Any = None, *, has_deadline: bool = True) -> list[Any]:
        """Returns every rank's value. ``tag`` says what this is, and must be the same on all."""
        with self.guard(tag):
            payload = wire.encode(value)
        with self._exchanging(tag) as waiting:
            payloads = self._gather_payloads(waiting, tag, payload, has_deadline)
        return self._decode(payloads)

    def merge(
        self, tag: str, tables: Tables, value: Any = None, facts: Mapping[str, str] | None = None
    ) -> tuple[Tables, list[Any], Mapping[str, str]]:
        """Returns the sums of the int64 ``tables``, every rank's value, and the facts of all ranks.

        A rank may lack any table or fact. Those that have a fact must agree on it.
        """
        with self.guard(tag):
            encoded = wire.encode(value)
            offer = Offer.of(tables, facts or {})
        with self._exchanging(tag) as waiting:
            payload = wire.join([encoded, *offer.parts(self._room - len(encoded))])
            payloads = self._gather_payloads(waiting, tag, payload, True)
            if not any(each[:1] == _SHORT_CUT for each in payloads):
                parts = [*map(wire.split, payloads)]
                offers = [each[1:] for each in parts]
                merged = add_offers(tag, offer, offers, partial(self._add, waiting))
                values = [each[0] for each in parts]
            else:
                merged, values = None, []
        if merged is None:
            # Some ranks have tried the short cut, and now come to the merge.
            return self.merge(tag, tables, value, facts)
        return merged[0], self._decode(values), merged[1]

    def short_cut(self, tag: str, data: bytes) -> list[wire.Bytes] | None:
        """In place of the `merge` with that tag: every rank's bytes, if all of them come this way.

        Otherwise it returns None, and the rank must go on to that merge, in which the others wait for it.
        """
        with self._exchanging(tag) as waiting:
            payloads = self._gather_payloads(waiting, tag, _SHORT_CUT + data, True)
        by_rank = [each[1:] for each in payloads if each[:1] == _SHORT_CUT]
        return by_rank if len(by_rank) == self.size else None

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        """If the block raises, the other ranks hear of it in place of their next exchange."""
        try:
            yield
        except BaseException as error:
            can_tell = self.size > 1 and self.broken_by is None and not self.backend.is_closed
            if can_tell and id(self) not in _channels_told(error):
                _channels_told(error).add(id(self))
                self._announce(f"{describe_error(error)} (in {doing})")
            raise

    def start_watchdog(self) -> Watchdog:
        """It watches the thread that speaks for the rank in the group of all."""
        watchdog = self._watchdog = self._watchdog or watchdog_of(self.backend)
        if self.backend.key == JOB:
            watchdog.follow_this_thread()
        else:
            watchdog.start()
        return watchdog

    def raise_if_others_failed(self, doing: str) -> None:
        """For long stretches without an exchange. Cheap enough for every step."""
        if self.size > 1 and time.monotonic() - self._polled_at > 2 * POLL_SECONDS:
            self._polled_at = time.monotonic()
            if Waiting(self.backend, self._exchanges, doing).failures():
                self.gather(doing)

    @contextmanager
    def _exchanging(self, tag: str) -> Iterator[Waiting]:
        if self.broken_by is not None:
            raise OutOfStepError(f"Cannot run {tag}: the ranks fell out of step before. {self.broken_by}")
        self._claims, self._conflicts = self.assumptions.take(), {}
        waiting = Waiting(
            self.backend, self._exchanges, tag, lambda: self.assumptions.explain_wait(self._claims)
        )
        self._count(waiting)
        try:
            try:
                yield waiting
            except TransportError as error:
                raise waiting.explain(error) from error
        except (MismatchError, RankFailedError) as error:
            # Every rank stops at the same round, so they are still in step.
            _channels_told(error).add(id(self))
            raise
        except BaseException as error:
            self.broken_by = describe_error(error)
            raise
        # Every rank has come this far, so none needs what was posted before.
        while self._unfinished:
            self._unfinished.pop().withdraw()
        self.assumptions.withdraw()
        # Only now, since a warning may be made an error, which must not cut the rounds short.
        if self._conflicts:
            assumptions.warn_once(self._conflicts, self._claims)

    def _count(self, waiting: Waiting) -> None:
        self._exchanges += 1
        if self.size > 1:
            self._unfinished.append(waiting)
            self.start_watchdog().observer.exchanges[self.backend.key] = self._exchanges

    def _gather_payloads(
        self, waiting: Waiting, tag: str, payload: bytes, has_deadline: bool
    ) -> list[wire.Bytes]:
        if self.size == 1:
            return [payload]
        assumed = assumptions.encode(self._claims).encode() if self._claims else b""
        self._owed.append(self._frame(tag, False, payload, assumed))
        rows, width = waiting.wait(self._send_owed, has_deadline).ravel().data, self._frame_bytes
        frames = [rows[start : start + width] for start in range(0, len(rows), width)]
        headers = map(_HEADER.unpack_from, frames)
        digests, assumed_digests, assumed_lengths, failed, lengths = zip(*headers, strict=True)
        bodies = [frame[_HEADER.size :][:length] for frame, length in zip(frames, lengths, strict=True)]

        if any(failed):
            texts = {rank: str(body, errors="replace") for rank, body in enumerate(bodies) if failed[rank]}
            raise failure_error(texts)
        # Before the tags, since data of unequal lengths is why ranks reach different operations.
        if len(set(assumed_digests)) > 1:
            by_rank = enumerate(self._gather_long(waiting, assumed, assumed_lengths))
            self._conflicts = assumptions.conflicts({rank: str(each, "utf-8") for rank, each in by_rank})
            assumptions.raise_if_vital(self._conflicts)
        if len(set(digests)) > 1:
            tags = waiting.wait(self.backend.gather(_padded(tag.encode()[:4096], 4096)))
            doing = {rank: bytes(row).rstrip(b"\0").decode(errors="replace") for rank, row in enumerate(tags)}
            raise _at_different_operations(doing)
        return list(bodies) if max(lengths) <= self._room else self._gather_long(waiting, payload, lengths)

    def _gather_long(self, waiting: Waiting, data: bytes, lengths: Sequence[int]) -> list[wire.Bytes]:
        rows = waiting.wait(self.backend.gather(_padded(data, max(lengths))))
        return [row.data[:length] for row, length in zip(rows, lengths, strict=True)]

    def _decode(self, payloads: list[Any]) -> list[Any]:
        device = self.backend.device
        return [wire.decode(payload, device) for payload in payloads]

    def _add(self, waiting: Waiting, flat: np.ndarray) -> np.ndarray:
        return flat if self.size == 1 or not len(flat) else waiting.wait(self.backend.add(flat))

    def _frame(self, tag: str, failed: bool, payload: bytes, assumed: bytes = b"") -> np.ndarray:
        digests = _digest(tag.encode(), 16), assumed and _digest(assumed, 8)
        header = _HEADER.pack(*digests, len(assumed), failed, len(payload))
        return _padded(header + payload[: self._room], self._frame_bytes)

    def _send_owed(self, seconds: float) -> np.ndarray | None:
        """Gathers the owed frames in order, and returns the last round."""
        frames = None
        while self._owed:
            self._in_flight = self._in_flight or self.backend.gather(self._owed[0])
            if (frames := self._in_flight(seconds)) is None:
                break
            self._owed.popleft()
            self._in_flight = None
        return frames

    def _announce(self, text: str) -> None:
        waiting = Waiting(self.backend, self._exchanges, text)
        waiting.announce_failure(text)
        self._count(waiting)
        self.assumptions.take()
        self._owed.append(self._frame("", True, text.encode(errors="replace")))
        # The others may be far from their next exchange. They will find the note on the board.
        with suppress(TransportError):
            self._send_owed(_ANNOUNCE_SECONDS)


def differing_tags(error: MismatchError) -> set[str]:
    """Those of the exchanges that the ranks were at. Empty if the ranks differ in something else."""
    return vars(error).setdefault("_instep_differing_tags", set())


def _at_different_operations(tags: Mapping[int, str]) -> MismatchError:
    error = MismatchError(f"The ranks are at different operations:{table_by_rank(tags)}")
    differing_tags(error).update(tags.values())
    return error


def _channels_told(error: BaseException) -> set[int]:
    """The channels whose ranks all know of this error, so that nested guards do not repeat it."""
    return vars(error).setdefault("_instep_channels_told", set())


def _digest(data: bytes, size: int) -> bytes:
    return hashlib.blake2b(data, digest_size=size).digest()


def _padded(data: bytes, length: int) -> np.ndarray:
    padded = np.zeros(length, np.uint8)
    padded.data[: len(data)] = data
    return padded
