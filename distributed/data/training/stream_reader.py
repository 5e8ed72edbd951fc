"""Reads a stream in seeded batches, from its start or from a `Place`."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from .. import monai
from ..fingerprints import fingerprint
from ..seeding import seeded
from . import snapshots
from .loader import Place

NO_MORE = "none"
"""The digest of what comes after a stream's last batch."""
READS_AGAIN = "again"
_LEAST_PATIENCE = 1000
"""In batches, for a shard's end. It may have none."""

_Read = Callable[[int, bool], tuple[Any, str]]
"""Reads the batch with that index, collates it if asked to, and gives it with its digest."""


@dataclass(frozen=True)
class StreamReader:
    """Makes this rank's batches of a stream, in the worker if there is one."""

    seed: int
    rank: int
    is_sharded: bool
    batch_size: int
    share: slice
    collate: Callable[[list[Any]], Any]
    ranks_are_threads: bool

    def batches(self, stream: Any, start: Place) -> Iterator[Any]:
        """First the digest of what comes at ``start``. Then each batch, with the place after it.

        The stream is read one batch ahead, for the digest that tells whether a resume was exact.
        """
        index = start.batches
        if start.stream is None or not snapshots.has_state(stream):
            read = self._open(stream, start.epoch)
            batch, digest = _skipping(read, 0, index)
        else:
            read, batch, digest = yield from self._resume(stream, start)
        yield digest
        first_digest = start.first_digest or digest
        while digest != NO_MORE:
            state = snapshots.take(stream) if snapshots.has_state(stream) else None
            index += 1
            following, digest = read(index, True)
            yield batch, Place(start.epoch, index, digest, state, first_digest)
            batch = following

    def _resume(self, stream: Any, start: Place) -> Generator[str, None, tuple[_Read, Any, str]]:
        """Through the stream's state. If that is not exact and reading from the start is, it does that."""
        fresh = self.state_of(stream)
        read = self._open(stream, start.epoch, start.stream)
        batch, digest = read(start.batches, True)
        if digest == start.digest:
            return read, batch, digest
        read = self._open(stream, start.epoch, fresh)
        if read(0, False)[1] == start.first_digest:
            yield READS_AGAIN
            return read, *_skipping(read, 1, start.batches)
        read = self._open(stream, start.epoch, start.stream)
        return read, *read(start.batches, True)

    def wind_on(self, stream: Any, left: Place) -> bool:
        """Readies it for the pass after one that stopped there. False if its first state does that."""
        if left.digest == NO_MORE:
            self._digests(stream, left, left.stream, [0])
            return True
        if hasattr(stream, "set_epoch"):
            return False
        # Only a trial shows what the stream does when it is left in mid-pass and iterated again.
        _, second = self._digests(stream, left, left.stream, [0, 1])
        (first,) = self._digests(stream, left, left.stream, [0])
        (again,) = self._digests(stream, left, None, [1])
        if again != second:
            # It begins anew, unless it always begins at the state that it has loaded.
            return again != first
        # It goes on. The rest of a pass that another rank has ended would make a short pass for all.
        rest = range(2, max(left.batches, _LEAST_PATIENCE))
        if not left.is_over or (again != NO_MORE and NO_MORE not in self._digests(stream, left, None, rest)):
            snapshots.load(stream, left.stream)
        return True

    def _digests(self, stream: Any, left: Place, state: Any, offsets: Iterable[int]) -> list[str]:
        """Of the batches that a new iterator gives, read as if they came so far after ``left``."""
        read, digests = self._open(stream, left.epoch, state), []
        for offset in offsets:
            ended = NO_MORE in digests[-1:]
            digests.append(NO_MORE if ended else read(left.batches + offset, False)[1])
        return digests

    def state_of(self, stream: Any) -> snapshots.Snapshot:
        """Before it has been read. torchdata's loader then makes an iterator, and so draws."""
        with seeded([self.seed, self.rank * self.is_sharded], self.ranks_are_threads):
            return snapshots.take(stream)

    def _open(self, stream: Any, epoch: int, state: Any = None) -> _Read:
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        if state is not None:
            snapshots.load(stream, state)
        return partial(self._read, _lazily(stream), monai.random_transforms(stream), epoch)

    def _read(
        self, samples: Iterator[Any], transforms: list[Any], epoch: int, index: int, collates: bool
    ) -> tuple[Any, str]:
        """A stream that all ranks read must draw alike on all, and a ``collate_fn`` must not."""
        own = [self.seed, epoch, index, self.rank]
        entropy = own if self.is_sharded else [self.seed, epoch, index]
        with seeded(entropy, self.ranks_are_threads) as reseed:
            monai.seed(transforms, entropy)
            whole = list(islice(samples, self.batch_size))
            if len(whole) < self.batch_size:
                return None, NO_MORE
            digest = fingerprint((whole[0], whole[-1]))
            if not self.is_sharded:
                reseed([*own, 1])
            return self.collate(whole[self.share]) if collates else None, digest


def _skipping(read: _Read, first: int, wanted: int) -> tuple[Any, str]:
    for index in range(first, wanted):
        read(index, False)
    return read(wanted, True)


def _lazily(stream: Any) -> Iterator[Any]:
    """A stream may draw in ``__iter__``, so that is put off until the generators are seeded."""
    yield from stream
