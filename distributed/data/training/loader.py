"""A loader that knows where it is: its passes, its epochs and its state."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, SequentialSampler

from ....common.arguments import check_int
from ...discovery import channel_of
from .. import checks
from ..loader import RankLoader
from .shards import ending_together

_STATE_VERSION = 2


class Place(NamedTuple):
    """How far a pass has got.

    Attributes:
        batches: How many it has handed out.
        digest: Of what comes next, by which a resumed pass checks that it repeats.
        stream: The stream's own state after the last batch, if it has one.
        first_digest: Of a stream's first batch, which tells whether reading it again would repeat the pass.
        is_over: It has said that there are no more.
    """

    epoch: int
    batches: int = 0
    digest: str | None = None
    stream: Any = None
    first_digest: str | None = None
    is_over: bool = False


class TrainLoader(RankLoader, ABC):
    """What `train_loader` returns: a DataLoader that knows where it is."""

    _name = "train_loader"
    _starts_at_once = False
    """Or else at its first batch: a sampler or stream would be moved on by a pass that an engine drops."""
    _has_new_sampler_epoch = False
    """``sampler.set_epoch`` has been called since the last pass was made."""

    def __init__(self, dataset: Any, batch_size: int | None, /, *, seed: int, **options: Any) -> None:
        super().__init__(dataset, batch_size, **options)
        self._seed = seed
        self._next_epoch = self._batches_asked_for = 0
        self._place: Place | None = None
        self._loaded: Place | None = None
        self._is_untouched, self._awaits_others = True, True
        self._has_warned_of_equal_parts = False
        self._built_at = time.monotonic()
        if not self._is_sharded:
            self._facts[checks.SEED] = seed
            if batch_size is not None:
                self._facts[checks.batch_size(self._name)] = batch_size

    def __iter__(self) -> "TrainPass":  # pyright: ignore[reportIncompatibleMethodOverride]
        loaded, self._loaded, self._has_new_sampler_epoch = self._loaded, None, False
        if loaded is None or loaded.is_over:
            self._place = Place(self._next_epoch)
            self._next_epoch += 1
        else:
            self._place = loaded
        self._assume(self._facts if self._is_sharded else self._facts | {checks.EPOCH: self._place.epoch})
        read = map(self._read, [self._place])
        batches = chain.from_iterable(iter(list(read)) if self._starts_at_once else read)
        if self._is_sharded:
            batches = ending_together(batches, channel_of(self._group), self._warn_of_equal_parts)
        return TrainPass(self, self._place, batches)

    @property
    def sampler(self) -> SequentialSampler:
        """For code that calls ``loader.sampler.set_epoch``. On several processes, ignite checks its type."""
        backend = channel_of(self._group).backend
        return _EpochSetter(self) if backend.size == 1 or backend.shares_process else _RanksEpochSetter(self)

    @sampler.setter
    def sampler(self, unused: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """DataLoader's constructor sets one."""

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch, counted from 0. Without it, each pass is the next epoch."""
        self._next_epoch = check_int("epoch", epoch, minimum=0)
        self._is_untouched &= epoch == 0
        self._place = self._loaded = None

    def state_dict(self) -> dict[str, Any]:
        """Where the next batch is. Unless the data is sharded, it loads on any rank at any world size."""
        return self._state_at(self._place)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass go on from there, if need be in mid-epoch."""
        if (version := state_dict.get("version")) not in (1, _STATE_VERSION):
            raise ValueError(f"This loader reads states of versions 1 and {_STATE_VERSION}, got {version!r}")
        saved, own = {"kind": "a shuffle", "shard": None, **state_dict}, self._settings()
        is_resharded = bool(saved["shard"] and own["shard"]) and saved["shard"][1] != own["shard"][1]
        for name, value in own.items():
            if not is_resharded and saved.get(name) != value:
                raise ValueError(f"The saved loader had {name}={saved.get(name)}, but this one has {value}")
        self._is_untouched = False
        if version == 1:
            self._wind_to(saved["position"])
            return
        place = saved["place"] and Place(**saved["place"])
        if is_resharded and place is not None:
            if not place.is_over:
                warnings.warn(
                    f"The data was sharded over {saved['shard'][1]} ranks and is now over {own['shard'][1]}, "
                    "so no rank's place in it is restored. The pass starts again, and repeats samples.",
                    stacklevel=1,
                )
            place = Place(place.epoch, is_over=place.is_over)
        self._place = self._loaded = place
        self._next_epoch = saved["next_epoch"]

    @abstractmethod
    def _read(self, start: Place) -> Iterator[tuple[Any, Place]]:
        """This rank's batches from there on, each with the place after it."""

    def _reached(self, place: Place) -> None:
        """A pass has handed out a batch, or said that there are no more."""
        # A set_epoch since the last batch stands.
        if self._place is not None or not place.is_over:
            self._place = place

    def _settings(self) -> dict[str, Any]:
        """What a saved state must match. ``shard`` is the rank and the world size."""
        channel = channel_of(self._group) if self._is_sharded else None
        shard = channel and (channel.rank, channel.size)
        return {"shard": shard, "seed": self._seed, "batch_size": self.batch_size}

    def _state_at(self, place: Place | None) -> dict[str, Any]:
        where = {"next_epoch": self._next_epoch, "place": place and place._asdict()}
        return {"version": _STATE_VERSION, **self._settings(), **where}

    def _wind_to(self, position: int) -> None:
        """To that many batches from the start, where no state of this loader's says more."""
        try:
            epoch, batches = divmod(position, len(self))
        except TypeError:
            epoch = batches = 0
            if position:
                warnings.warn(
                    f"The trainer is at step {position}, but a train_loader without a length cannot be "
                    "wound there, and starts again. Save and load it too, or use Checkpoint(resume=True).",
                    stacklevel=1,
                )
        self._place = self._loaded = Place(epoch, batches) if batches else None
        self._next_epoch = epoch + bool(batches)

    def _miscounting(self) -> str | None:
        """Why an evaluation on it would not count each sample once."""
        return (
            "train_loader drops a short last batch, and its sampler or shards may repeat or leave out samples"
        )

    def _own_share(self) -> slice:
        """Of a global batch."""
        channel = channel_of(self._group)
        if self.batch_size is not None and self.batch_size < channel.size:
            raise ValueError(f"A global batch of {self.batch_size} cannot be shared by {channel.size} ranks")
        return slice(channel.rank, None, channel.size)

    def _warn_of_equal_parts(self) -> None:
        if not self._has_warned_of_equal_parts:
            self._has_warned_of_equal_parts = True
            warnings.warn(
                "train_loader has sharded=True, but all ranks begin with the same batch, so they train on "
                "the same samples. If all hold the same data, leave sharded= out.",
                stacklevel=1,
            )

    def _compare_on_board(self) -> None:
        """Ranks with unequal data may never reach an exchange, since one waits for the other's gradients.

        A first batch may be a peek of one rank alone. By the third, all have usually passed their second.
        """
        self._batches_asked_for = asked = self._batches_asked_for + 1
        channel = channel_of(self._group)
        if asked == 2:
            channel.assumptions.post()
        elif self._awaits_others and asked > 2 and (asked - 2).bit_count() == 1:
            with channel.guard(self._name):
                self._awaits_others = not channel.assumptions.check_posted()


class TrainPass:
    """One pass over a `TrainLoader`. It keeps its own place, since another may run inside it."""

    def __init__(self, loader: TrainLoader, place: Place, batches: Iterator[tuple[Any, Place]]) -> None:
        self.loader, self.place, self._batches = loader, place, batches
        self._share = loader._new_share()
        # A pass that resumes in mid-epoch began in an earlier run.
        self._has_begun = place.batches > 0

    def __iter__(self) -> "TrainPass":
        return self

    def __next__(self) -> Any:
        loader = self.loader
        if not self._has_begun:
            self._begin()
        loader._is_untouched = False
        loader._compare_on_board()
        try:
            batch, self.place = next(self._batches)
        except StopIteration:
            if not self.place.is_over:
                self.place = self.place._replace(is_over=True)
                loader._reached(self.place)
            raise
        loader._reached(self.place)
        if self._share is not None:
            self._share.note(batch)
        return loader._on_device(batch)

    @property
    def place_to_resume(self) -> Place | None:
        """None if its first batch will begin another epoch, as a new pass would."""
        return None if not self._has_begun and self.loader._has_new_sampler_epoch else self.place

    def _begin(self) -> None:
        """As with DistributedSampler, an epoch that is set before the first batch counts for this pass.

        Lightning relies on that: when it starts or resumes, it makes the iterator first.
        """
        loader = self.loader
        if loader._has_new_sampler_epoch and loader._next_epoch == self.place.epoch:
            loader._next_epoch += 1
        elif loader._has_new_sampler_epoch:
            # This frees any persistent workers for the new pass.
            self._batches = iter(())
            vars(self).update(vars(iter(loader)))
        self._has_begun, loader._has_new_sampler_epoch = True, False


class _EpochSetter(SequentialSampler):
    def __init__(self, loader: TrainLoader) -> None:
        self.data_source: Any = loader.dataset
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
        self._loader._has_new_sampler_epoch = True


class _RanksEpochSetter(_EpochSetter, DistributedSampler[int]):
    pass
