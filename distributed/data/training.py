"""`train_loader`: global batches that do not depend on the number of ranks."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from ...common.arguments import check_int
from ..discovery import GroupLike, channel_of
from .loader import RankLoader, check_options
from .workers import SeededIndices

_STATE_VERSION = 1


def train_loader(
    dataset: Dataset[Any], batch_size: int, seed: int = 0, *, group: GroupLike = None, **options: Any
) -> "TrainLoader":
    """A loader that gives each rank its share of every shuffled global batch, on that rank's device.

    ``batch_size`` is the global one, and shares differ by at most one. The global batches depend on
    ``seed`` and the epoch alone. A short last batch is dropped, so all ranks take equally many steps.
    Each pass over the loader is a new epoch. ``options`` are those of DataLoader.
    """
    check_options("train_loader", batch_size, options)
    if isinstance(dataset, IterableDataset):
        raise TypeError(f"train_loader shuffles by index, and {type(dataset).__name__} is an IterableDataset")
    batches = _SharedBatches(dataset, batch_size, check_int("seed", seed, minimum=0), group)
    if len(batches) == 0:
        raise ValueError(f"batch_size is {batch_size}, but the data set has only {batches.samples} samples")
    return TrainLoader(dataset, batch_size, group, batch_sampler=batches, **options)


class _SharedBatches:
    def __init__(self, dataset: Any, batch_size: int, seed: int, group: GroupLike) -> None:
        self.samples, self.batch_size, self.seed, self._group = len(dataset), batch_size, seed, group
        self.epoch = self.first = 0

    def __len__(self) -> int:
        return self.samples // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        channel, epoch = channel_of(self._group), self.epoch
        if self.batch_size < channel.size:
            raise ValueError(f"A global batch of {self.batch_size} cannot be shared by {channel.size} ranks")
        # NumPy promises that RandomState's streams never change, so a run resumes on any version.
        order = np.random.RandomState(np.random.MT19937([self.seed, epoch])).permutation(self.samples)
        for index in range(self.first, len(self)):
            share = order[index * self.batch_size : (index + 1) * self.batch_size][
                channel.rank :: channel.size
            ]
            yield SeededIndices(share.tolist(), entropy=[self.seed, epoch, index, channel.rank])


class TrainLoader(RankLoader):
    """What `train_loader` returns: a DataLoader that knows where it is."""

    def __init__(self, dataset: Dataset[Any], nominal_size: int, group: GroupLike, /, **options: Any) -> None:
        super().__init__(dataset, nominal_size, group, **options)
        self._batches: _SharedBatches = options["batch_sampler"]
        self._position = 0
        self._stays_put = True

    def __iter__(self) -> Iterator[Any]:
        if not self._stays_put:
            self._position = max(math.ceil(self._position / len(self)), self._batches.epoch + 1) * len(self)
        self._stays_put = False
        self._batches.epoch, self._batches.first = divmod(self._position, len(self))
        return map(self._counted, super().__iter__())

    def _counted(self, batch: Any) -> Any:
        self._position += 1
        return batch

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch, counted from 0. Without it, each pass is the next epoch."""
        self._seek(check_int("epoch", epoch, minimum=0) * len(self))

    def state_dict(self) -> dict[str, int]:
        """Where the next batch is. It is the same on all ranks, and loads at any world size."""
        return {"version": _STATE_VERSION, "position": self._position, **self._settings()}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Makes the next pass go on from there, if need be in mid-epoch."""
        if state_dict.get("version") != _STATE_VERSION:
            raise ValueError(
                f"This loader reads states of version {_STATE_VERSION}, got {state_dict.get('version')!r}"
            )
        for name, value in self._settings().items():
            if state_dict[name] != value:
                raise ValueError(f"The saved loader had {name}={state_dict[name]}, but this one has {value}")
        self._seek(state_dict["position"])

    def _seek(self, position: int) -> None:
        self._position, self._stays_put = position, True

    def _settings(self) -> dict[str, int]:
        return {name: getattr(self._batches, name) for name in ("seed", "batch_size", "samples")}
