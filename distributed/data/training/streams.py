"""`train_loader` on a stream."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

from ...discovery import channel_of
from ...exchange.long_work import long_work
from .. import checks
from . import snapshots
from .loader import Place, TrainLoader
from .stream_reader import NO_MORE, READS_AGAIN, StreamReader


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
        # The first digest comes once the stream has been skipped forward.
        with long_work("resuming") if start.batches else nullcontext():
            while (digest := next(items)) == READS_AGAIN:
                warnings.warn(
                    f"The state_dict of {name} leaves something out, such as a shuffle buffer. To resume "
                    f"exactly, train_loader reads its first {start.batches} batches again. If that takes "
                    "too long, make the state whole, or shuffle the data beforehand.",
                    stacklevel=1,
                )
        if digest == NO_MORE and not start.batches and self._first_state is not None and not is_retry:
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
        if digest == NO_MORE and not start.batches and not self._is_sharded:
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
            if (is_as_left and left.digest == NO_MORE) or reader.wind_on(stream, left):
                return
        elif stands_at is None:
            return
        snapshots.load(stream, self._first_state)

    def _reader(self) -> StreamReader:
        channel = channel_of(self._group)
        size, share, collate = self.batch_size, self._own_share(), self.collate_fn
        if size is None:
            size, share, collate = 1, slice(None), itemgetter(0)
        elif self._is_sharded:
            size, share = len(range(size)[share]), slice(None)
        threads = channel.backend.shares_process
        return StreamReader(self._seed, channel.rank, self._is_sharded, size, share, collate, threads)


def _is_peek(place: Place) -> bool:
    return place.batches <= 1 and place.digest != NO_MORE and not place.is_over
