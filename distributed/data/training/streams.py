"""`train_loader` on a stream."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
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

_Read = Callable[[int, bool], tuple[Any, str]]
"""Reads the batch with that index, collates it if asked to, and gives it with its digest."""


class StreamLoader(TrainLoader):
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

    def _samples(self) -> int | None:
        try:
            return len(self.dataset)  # pyright: ignore[reportArgumentType]
        except TypeError:
            return None

    def _settings(self) -> dict[str, Any]:
        return {"kind": "a stream", **super()._settings()}

    def _read(self, start: Place, ended: Place | None) -> Iterator[tuple[Any, Place]]:
        reader, name = self._reader(), type(self.dataset).__name__
        # A worker reads a copy, so only without one does the stream carry anything from pass to pass.
        if snapshots.has_state(self.dataset) and not self.num_workers:
            self._carry_over(reader, ended)
        items = self._load_stream(partial(reader.batches, start=start))
        while (digest := next(items)) == _READS_AGAIN:
            warnings.warn(
                f"The state_dict of {name} leaves something out, such as a shuffle buffer. To resume "
                f"exactly, train_loader reads its first {start.batches} batches again. If that takes too "
                "long, make the state whole, or shuffle the data beforehand.",
                stacklevel=1,
            )
        self._last_handed_out = start._replace(digest=digest)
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

    def _carry_over(self, reader: "_Reader", ended: Place | None) -> None:
        """Leaves the stream as the pass before did: read to its end, or else put back to its start."""
        stream: Any = self.dataset
        if self._first_state is None:
            self._first_state = reader.state_of(stream)
        elif self._last_handed_out is not None and self._last_handed_out.digest != _NO_MORE:
            snapshots.load(stream, self._first_state)
        if ended is not None and ended.stream is not None and ended.digest == _NO_MORE:
            deque(reader.batches(stream, ended), maxlen=0)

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


def _skipping(read: _Read, first: int, wanted: int) -> tuple[Any, str]:
    for index in range(first, wanted):
        read(index, False)
    return read(wanted, True)


def _lazily(stream: Any) -> Iterator[Any]:
    """A stream may draw in ``__iter__``, so that is put off until the generators are seeded."""
    yield from stream
