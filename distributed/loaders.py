"""Data loaders whose batches do not depend on the number of ranks."""

import copy
import math
from collections.abc import Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from .arguments import check_int
from .discovery import GroupLike, channel_of
from .loader_workers import SeededIndices, WorkerStart, holding_sigterm

_STATE_VERSION = 1


def eval_loader(
    dataset: Dataset[Any], batch_size: int, *, group: GroupLike = None, **options: Any
) -> DataLoader[Any]:
    """A loader that gives each sample to exactly one rank, once, on that rank's device.

    It deals whole batches: batch k goes to rank k mod size. A model's outputs change in the last bits
    with the make-up of a batch, and this way the batches are the same at any world size. A rank may
    get none, which `evaluate` allows for.

    Every rank reads the whole of an iterable data set, in at most one worker, and keeps its own
    batches. So the stream must be the same on all ranks. ``options`` are those of DataLoader.
    """
    _check_options("eval_loader", batch_size, options)
    if not isinstance(dataset, IterableDataset):
        return _Loader(
            dataset, batch_size, group, batch_sampler=_DealtBatches(dataset, batch_size, group), **options
        )
    # Without knowing whether the stream splits itself among workers, only one is safe.
    options["num_workers"] = min(options.get("num_workers", 0), 1)
    options["collate_fn"] = options.get("collate_fn") or default_collate
    return _StreamLoader(_DealtStream(dataset, batch_size), batch_size, group, batch_size=None, **options)


def train_loader(
    dataset: Dataset[Any], batch_size: int, seed: int = 0, *, group: GroupLike = None, **options: Any
) -> "TrainLoader":
    """A loader that gives each rank its share of every shuffled global batch, on that rank's device.

    ``batch_size`` is the global one, and shares differ by at most one. The global batches depend on
    ``seed`` and the epoch alone. A short last batch is dropped, so all ranks take equally many steps.
    Each pass over the loader is a new epoch. ``options`` are those of DataLoader.
    """
    _check_options("train_loader", batch_size, options)
    if isinstance(dataset, IterableDataset):
        raise TypeError(f"train_loader shuffles by index, and {type(dataset).__name__} is an IterableDataset")
    batches = _SharedBatches(dataset, batch_size, check_int("seed", seed, minimum=0), group)
    if len(batches) == 0:
        raise ValueError(f"batch_size is {batch_size}, but the data set has only {batches.samples} samples")
    return TrainLoader(dataset, batch_size, group, batch_sampler=batches, **options)


def _check_options(loader: str, batch_size: int, options: Mapping[str, Any]) -> None:
    check_int("batch_size", batch_size, minimum=1)
    for name in ("shuffle", "sampler", "batch_sampler", "drop_last", "generator", "in_order"):
        if name in options:
            raise TypeError(f"{loader} chooses and orders the samples itself, so it takes no {name}=")


def _placed(batch: Any, device: torch.device, is_pinned: bool) -> Any:
    def place(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return part.to(device, non_blocking=is_pinned)
        # A PackedSequence, say, knows which of its tensors must stay on the host.
        if hasattr(part, "to"):
            return part.to(device)
        if isinstance(part, MutableMapping):
            part = copy.copy(part)
            part.update(_placed(dict(part), device, is_pinned))
        return part

    return tree_map(place, batch, is_leaf=lambda part: hasattr(part, "to"))


class _DealtBatches:
    def __init__(self, dataset: Any, batch_size: int, group: GroupLike) -> None:
        self._samples, self._batch_size, self._group = len(dataset), batch_size, group

    def _own(self) -> range:
        channel = channel_of(self._group)
        return range(channel.rank, math.ceil(self._samples / self._batch_size), channel.size)

    def __len__(self) -> int:
        return len(self._own())

    def __iter__(self) -> Iterator[list[int]]:
        for index in self._own():
            start = index * self._batch_size
            yield SeededIndices(range(start, min(start + self._batch_size, self._samples)), entropy=[index])


class _DealtStream(IterableDataset[Any]):
    """Passes attributes on, since a ``worker_init_fn`` takes it for the user's own data set."""

    def __init__(self, stream: IterableDataset[Any], batch_size: int) -> None:
        vars(self).update(_stream=stream, _batch_size=batch_size, _share=(0, 1))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stream", object()), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stream, name, value)

    def __iter__(self) -> Iterator[list[Any]]:
        samples = iter(self._stream)
        batches = iter(lambda: list(islice(samples, self._batch_size)), [])
        rank, size = self._share
        return islice(batches, rank, None, size)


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


class _Loader(DataLoader[Any]):
    def __init__(self, dataset: Dataset[Any], nominal_size: int, group: GroupLike, /, **options: Any) -> None:
        options["worker_init_fn"] = WorkerStart(options.get("worker_init_fn"))
        # Without a generator of its own, every pass would draw from the default one.
        super().__init__(dataset, generator=torch.Generator().manual_seed(0), **options)
        vars(self)["batch_size"] = nominal_size
        self._group = group

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        backend = channel_of(self._group).backend
        with holding_sigterm(self):
            batches = super().__iter__()
        if backend.device.type == "cpu":
            return batches

        def place(batch: Any) -> Any:
            backend.end_step()
            return _placed(batch, backend.device, self.pin_memory)

        return map(place, batches)


class _StreamLoader(_Loader):
    def __iter__(self) -> Iterator[Any]:
        # A worker process cannot look up its rank.
        channel = channel_of(self._group)
        vars(self.dataset)["_share"] = channel.rank, channel.size
        return super().__iter__()


class TrainLoader(_Loader):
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
