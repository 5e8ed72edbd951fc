"""`train_loader` on a stream."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from ...discovery import channel_of
from .. import checks, monai
from ..fingerprints import fingerprint
from ..seeding import seeded
from . import snapshots
from .loader import Place, TrainLoader

_NO_MORE = "none"
"""The digest of what comes after a stream's last batch."""
_READS_AGAIN = "again"
_LEAST_PATIENCE = 1000
"""In batches, for a shard's end. It may have none."""

_Read = Callable[[int, bool], tuple[Any, str]]
"""Reads the batch with that index, collates it if asked to, and gives it with its digest."""


class StreamLoader(TrainLoader):
    """One whose stream may carry a state from pass to pass.

    Attributes:
        _left_at: Where the last pass that was more than a peek has got to. The next follows on from there.
        _stands_at: How far the stream itself has been read, in whichever pass.
        _reading: The start of the pass that has the stream.
    """

    _left_at: Place | None = None
    _stands_at: Place | None = None
    _reading: Place | None = None

    def __init__(self, stream: Any, batch_size: int | None, /, **options: Any) -> None:
        super().__init__(stream, batch_size, **options)
        self._first_state: Any = None
        if not self._is_sharded and (samples := self._samples()) is not None:
            self._facts[checks.length(self._name)] = f"{samples} samples"

    def __len__(self) -> int:
        if self._is_sharded or self.batch_size is None or (samples := self._samples()) is None:
            raise TypeError("This train_loader has no length: it ends when its stream does")
        return samples // self.batch_size

    def state_dict(self) -> dict[str, Any]:
        return snapshots.storable(super().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict.get("left_at") and state_dict["shard"] == self._settings()["shard"]:
            self._left_at = Place(**state_dict["left_at"])
        else:
            self._left_at = None if self._place is None or _is_peek(self._place) else self._place

    def _samples(self) -> int | None:
        try:
            return len(self.dataset)  # pyright: ignore[reportArgumentType]
        except TypeError:
            return None

    def _settings(self) -> dict[str, Any]:
        return {"kind": "a stream", **super()._settings()}

    def _state_at(self, place: Place | None) -> dict[str, Any]:
        left = None if self._left_at is place else self._left_at
        return super()._state_at(place) | {"left_at": left and left._asdict()}

    def _reached(self, place: Place) -> None:
        super()._reached(place)
        if not _is_peek(place):
            self._left_at = place

    def _read(self, start: Place) -> Iterator[tuple[Any, Place]]:
        # A worker reads a copy, so only without one does the stream carry anything from pass to pass.
        if self.num_workers or not snapshots.has_state(self.dataset):
            yield from self._start(start)
            return
        self._carry_over(start)
        items, self._reading = self._start(start), start
        while (item := next(items, None)) is not None:
            self._stands_at = place = item[1]
            yield item
            if self._reading is not start and not hasattr(self.dataset, "set_epoch"):
                # A pass inside this one has moved the stream.
                items, self._reading = self._start(place), start

    def _start(self, start: Place, is_retry: bool = False) -> Iterator[tuple[Any, Place]]:
        reader, name = self._reader(), type(self.dataset).__name__
        items = self._load_stream(partial(reader.batches, start=start))
        while (digest := next(items)) == _READS_AGAIN:
            warnings.warn(
                f"The state_dict of {name} leaves something out, such as a shuffle buffer. To resume "
                f"exactly, train_loader reads its first {start.batches} batches again. If that takes too "
                "long, make the state whole, or shuffle the data beforehand.",
                stacklevel=1,
            )
        if digest == _NO_MORE and not start.batches and self._first_state is not None and not is_retry:
            # It does not go back to its start by itself.
            snapshots.load(self.dataset, self._first_state)
            return self._start(start, is_retry=True)
        if not self._is_sharded:
            self._assume({checks.first_batch(self._name): f"samples with the digest {digest}"})
        if start.digest not in (None, digest):
            warnings.warn(
                f"train_loader cannot resume exactly: {name} goes on with other samples than it would have. "
                "Let its order depend on set_epoch and on the default generators of torch, NumPy and random "
                "alone, or give it a state_dict that holds all the rest.",
                stacklevel=1,
            )
        if digest == _NO_MORE and not start.batches and not self._is_sharded:
            raise ValueError(
                f"batch_size is {self.batch_size}, but {name} gave fewer samples in epoch {start.epoch}"
            )
        return items

    def _carry_over(self, start: Place) -> None:
        """Readies the stream for a pass, from saved states alone, so that a resumed run does the same."""
        stream: Any = self.dataset
        reader, left, stands_at = self._reader(), self._left_at, self._stands_at
        self._stands_at = start
        if self._first_state is None:
            self._first_state = reader.state_of(stream)
        if left is not None and left.stream is not None and not start.batches:
            is_as_left = stands_at is not None and stands_at.stream is left.stream
            if (is_as_left and left.digest == _NO_MORE) or reader.wind_on(stream, left):
                return
        elif stands_at is None:
            return
        snapshots.load(stream, self._first_state)

    def _reader(self) -> "_Reader":
        channel = channel_of(self._group)
        size, share, collate = self.batch_size, self._own_share(), self.collate_fn
        if size is None:
            size, share, collate = 1, slice(None), itemgetter(0)
        elif self._is_sharded:
            size, share = len(range(size)[share]), slice(None)
        threads = channel.backend.shares_process
        return _Reader(self._seed, channel.rank, self._is_sharded, size, share, collate, threads)


@dataclass(frozen=True)
class _Reader:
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
        while digest != _NO_MORE:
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
            yield _READS_AGAIN
            return read, *_skipping(read, 1, start.batches)
        read = self._open(stream, start.epoch, start.stream)
        return read, *read(start.batches, True)

    def wind_on(self, stream: Any, left: Place) -> bool:
        """Readies it for the pass after one that stopped there. False if its first state does that."""
        if left.digest == _NO_MORE:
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
        if not left.is_over or (
            again != _NO_MORE and _NO_MORE not in self._digests(stream, left, None, rest)
        ):
            snapshots.load(stream, left.stream)
        return True

    def _digests(self, stream: Any, left: Place, state: Any, offsets: Iterable[int]) -> list[str]:
        """Of the batches that a new iterator gives, read as if they came so far after ``left``."""
        read, digests = self._open(stream, left.epoch, state), []
        for offset in offsets:
            ended = _NO_MORE in digests[-1:]
            digests.append(_NO_MORE if ended else read(left.batches + offset, False)[1])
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
                return None, _NO_MORE
            digest = fingerprint((whole[0], whole[-1]))
            if not self.is_sharded:
                reseed([*own, 1])
            return self.collate(whole[self.share]) if collates else None, digest


def _is_peek(place: Place) -> bool:
    return place.batches <= 1 and place.digest != _NO_MORE and not place.is_over


def _skipping(read: _Read, first: int, wanted: int) -> tuple[Any, str]:
    for index in range(first, wanted):
        read(index, False)
    return read(wanted, True)


def _lazily(stream: Any) -> Iterator[Any]:
    """A stream may draw in ``__iter__``, so that is put off until the generators are seeded."""
    yield from stream
