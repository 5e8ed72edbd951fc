"""`train_loader` on a stream."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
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
        reader = self._reader()
        # A worker reads a copy, so only without one does the stream carry anything from pass to pass.
        if snapshots.has_state(self.dataset) and not self.num_workers:
            self._carry_over(reader, ended)
        items = self._load_stream(partial(reader.batches, start=start))
        digest = next(items)
        self._last_handed_out = start._replace(digest=digest)
        if not self._is_sharded:
            self._assume({checks.first_batch(self._name): f"samples with the digest {digest}"})
        if start.digest not in (None, digest):
            cause = "its state_dict leaves something out, such as a shuffle buffer" if start.stream else ""
            warnings.warn(
                f"train_loader cannot resume exactly: {type(self.dataset).__name__} goes on with other "
                f"samples than it would have, since {cause or 'it does not repeat its order'}. A stream "
                "without state_dict is read again from its start, which is exact if its order depends on "
                "set_epoch and on the default generators of torch, NumPy and random alone.",
                stacklevel=1,
            )
        if digest == _NO_MORE and not start.batches and not self._is_sharded:
            name = type(self.dataset).__name__
            raise ValueError(
                f"batch_size is {self.batch_size}, but {name} gave fewer samples in epoch {start.epoch}"
            )
        return items

    def _carry_over(self, reader: "_Reader", ended: Place | None) -> None:
        """Leaves the stream as the pass before did: read to its end, or else put back to its start."""
        stream: Any = self.dataset
        if self._first_state is None:
            self._first_state = snapshots.take(stream)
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
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(start.epoch)
        resumes_itself = start.stream is not None and snapshots.has_state(stream)
        if resumes_itself:
            snapshots.load(stream, start.stream)
        samples = _lazily(stream)
        read = partial(self._read, samples, monai.random_transforms(stream), start.epoch)
        for index in range(start.batches if resumes_itself else 0, start.batches):
            read(index, collates=False)

        index = start.batches
        batch, digest = read(index)
        yield digest
        while digest != _NO_MORE:
            state = snapshots.take(stream) if snapshots.has_state(stream) else None
            index += 1
            following, digest = read(index)
            yield batch, Place(start.epoch, index, digest, state)
            batch = following

    def _read(
        self, samples: Iterator[Any], transforms: list[Any], epoch: int, index: int, collates: bool = True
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


def _lazily(stream: Any) -> Iterator[Any]:
    """A stream may draw in ``__iter__``, so that is put off until the generators are seeded."""
    yield from stream
