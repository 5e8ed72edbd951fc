"""`train_loader` on a data set that has indices."""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

from ...discovery import channel_of
from ...exchange.long_work import long_work
from .. import checks, monai
from ..seeding import SeededIndices, seeded
from .loader import Place, TrainLoader
from .orders import Drawing, SampledOrder, ShuffledOrder


class IndexedLoader(TrainLoader):
    def __init__(
        self, dataset: Any, batch_size: int | None, order: ShuffledOrder | SampledOrder, /, **options: Any
    ) -> None:
        super().__init__(dataset, batch_size, batch_sampler=_Upcoming(), **options)
        self._order, self._samples = order, len(dataset)
        self._starts_at_once = isinstance(order, ShuffledOrder)
        self._has_warned_of_repeats = False
        self._workers_owner: Callable[[], Any] = _nobody
        if self._is_sharded:
            return
        self._facts |= checks.about_dataset(self._name, dataset, must_be_same_split=False)
        if isinstance(order, ShuffledOrder) and self._samples < (batch_size or 0):
            raise ValueError(f"batch_size is {batch_size}, but the data set has only {self._samples} samples")

    def __len__(self) -> int:
        if self._is_sharded:
            raise TypeError("A sharded train_loader has no length: it ends when the first rank runs out")
        return self._order.count(self._drawing())

    def state_dict(self) -> dict[str, Any]:
        """In version 1 where that can say it all, so that programs which read ``position`` go on working."""
        place = self._place
        if self._is_sharded or not isinstance(self._order, ShuffledOrder):
            return super().state_dict()
        if place is None or place.batches == len(self):
            position = self._next_epoch * len(self)
        elif self._next_epoch == place.epoch + 1:
            position = place.epoch * len(self) + place.batches
        else:
            return super().state_dict()
        settings = {"seed": self._seed, "batch_size": self.batch_size, "samples": self._samples}
        return {"version": 1, "position": position, **settings}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if isinstance(self._order, SampledOrder):
            self._order.saved_history = tuple(map(tuple, state_dict.get("draws", ())))

    def _settings(self) -> dict[str, Any]:
        return {"kind": self._order.kind, **super()._settings(), "samples": self._samples}

    def _state_at(self, place: Place | None) -> dict[str, Any]:
        state = super()._state_at(place)
        if isinstance(self._order, SampledOrder):
            state["draws"] = self._order.saved_history or self._order.history
        return state

    def _miscounting(self) -> str | None:
        if isinstance(self._order, SampledOrder) or self._is_sharded:
            return super()._miscounting()
        lost = self._samples - len(self) * self._drawing().batch_size
        return (
            f"train_loader drops {lost} of the {self._samples} samples, as a short last batch"
            if lost
            else None
        )

    def _read(self, start: Place) -> Iterator[tuple[Any, Place]]:
        channel = channel_of(self._group)
        share = slice(None) if self._is_sharded else self._own_share()
        digest, order = self._order.draw(self._drawing(), start.epoch, is_resumed=start.digest is not None)
        self._check_order(digest, start)
        transforms = [] if self.num_workers else monai.random_transforms(self.dataset)
        # A resumed pass reads ahead at another moment, so its draws cannot come from the run's generators.
        needs_seeds = self._is_sharded and not self.num_workers

        def entropy(index: int) -> list[int]:
            return [self._seed, start.epoch, index, channel.rank]

        def load(index: int) -> tuple[Any, Place]:
            monai.seed(transforms, entropy(index))
            with seeded(entropy(index), channel.backend.shares_process) if needs_seeds else nullcontext():
                return next(batches), Place(start.epoch, index + 1, digest)

        with long_work("resuming"):
            deque(islice(order, start.batches), maxlen=0)
        rest = enumerate(order, start.batches)
        shares = (SeededIndices(self._share_of(batch, share), entropy(index)) for index, batch in rest)
        batches = self._start_loading(shares, owner=load)
        # Unlike a generator, this goes on after a batch that failed to load, as a DataLoader does.
        return map(load, count(start.batches))

    def _drawing(self) -> Drawing:
        channel = channel_of(self._group)
        entropy, size = (self._seed,), self.batch_size
        if self._is_sharded:
            entropy, size = (self._seed, channel.rank), size and len(range(size)[self._own_share()])
        return Drawing(entropy, size, channel.backend.shares_process)

    def _check_order(self, digest: str | None, start: Place) -> None:
        if digest is not None and not self._is_sharded:
            self._assume({checks.sampler_order(self._seed, start.epoch): f"one with the digest {digest}"})
        if start.digest not in (None, digest):
            warnings.warn(
                f"train_loader cannot resume exactly: its sampler gives another order for epoch "
                f"{start.epoch} than it did before, so samples are skipped or repeated. Let it draw from the "
                "default generators of torch, NumPy or random, or seed its own.",
                stacklevel=1,
            )

    def _share_of(self, batch: list[Any], share: slice) -> list[Any]:
        if self._is_sharded:
            return batch
        if len(batch) < share.step and not self._has_warned_of_repeats:
            self._has_warned_of_repeats = True
            warnings.warn(
                f"The batch sampler gave a batch of {len(batch)}, which {share.step} ranks cannot share, so "
                "its samples are repeated. Let it drop batches that are smaller than the number of ranks.",
                stacklevel=1,
            )
        return batch[share] or [batch[share.start % len(batch)]]

    def _start_loading(self, shares: Iterator[SeededIndices], owner: Any) -> Iterator[Any]:
        """Persistent workers serve one owner for as long as it lives. A pass inside that gets its own."""
        upcoming: Any = self.batch_sampler
        are_persistent, are_free = self.persistent_workers, self._workers_owner() is None
        if are_persistent and are_free:
            self._workers_owner = weakref.ref(owner)
        upcoming.shares, vars(self)["persistent_workers"] = shares, are_persistent and are_free
        try:
            return self._load_by_index()
        finally:
            upcoming.shares, vars(self)["persistent_workers"] = None, are_persistent


def _nobody() -> None:
    return None


class _Upcoming:
    """The DataLoader's batch sampler. It hands over the indices of the pass that is starting."""

    shares: Iterator[SeededIndices] | None = None

    def __iter__(self) -> Iterator[SeededIndices]:
        if self.shares is None:
            raise TypeError("train_loader draws its indices for each pass. Iterate the loader itself.")
        return self.shares
