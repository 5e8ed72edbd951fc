"""`eval_loader`: each sample once, in batches that do not depend on the number of ranks."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

from torch.utils.data import Dataset, IterableDataset, default_collate

from ..discovery import GroupLike, channel_of
from .loader import RankLoader, check_options
from .positions import note_reading
from .workers import SeededIndices


def eval_loader(
    dataset: Dataset[Any], batch_size: int, *, group: GroupLike = None, **options: Any
) -> "EvalLoader":
    """A loader that gives each sample to exactly one rank, once, on that rank's device.

    It deals whole batches: batch k goes to rank k mod size. A model's outputs change in the last bits
    with the make-up of a batch, and this way the batches are the same at any world size. A rank may
    get none, which `evaluate` allows for.

    Every rank reads the whole of an iterable data set, in at most one worker, and keeps its own
    batches. So the stream must be the same on all ranks. ``options`` are those of DataLoader.

    The loader's ``positions`` are the indices in the data set of its latest batch:

    >>> loader = eval_loader(list("abcde"), batch_size=2)
    >>> [list(loader.positions) for batch in loader]
    [[0, 1], [2, 3], [4]]
    """
    check_options("eval_loader", batch_size, options)
    if not isinstance(dataset, IterableDataset):
        return EvalLoader(
            dataset, batch_size, group, batch_sampler=_DealtBatches(dataset, batch_size, group), **options
        )
    # Without knowing whether the stream splits itself among workers, only one is safe.
    options["num_workers"] = min(options.get("num_workers", 0), 1)
    options["collate_fn"] = options.get("collate_fn") or default_collate
    return _StreamLoader(_DealtStream(dataset, batch_size), batch_size, group, batch_size=None, **options)


class EvalLoader(RankLoader):
    """What `eval_loader` returns.

    Attributes:
        positions: Where in the data set the samples of the latest batch are. None before the first.
    """

    positions: range | None = None

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self, self._counted_batches())

    def _counted_batches(self) -> Iterator[tuple[int, Any]]:
        """Each batch, after its number of samples."""
        dealt: Any = self.batch_sampler
        return zip(map(len, dealt), super().__iter__(), strict=True)


class _StreamLoader(EvalLoader):
    def _counted_batches(self) -> Iterator[tuple[int, Any]]:
        # A worker process cannot look up its rank.
        channel = channel_of(self._group)
        vars(self.dataset)["_share"] = channel.rank, channel.size
        # The iterator takes this function along, and the loader keeps the user's.
        collate, self.collate_fn = self.collate_fn, partial(_with_count, self.collate_fn)
        try:
            return RankLoader.__iter__(self)
        finally:
            self.collate_fn = collate


class _Pass:
    """One pass over an `EvalLoader`. It counts here, since workers load ahead of what is handed out."""

    def __init__(self, loader: EvalLoader, counted_batches: Iterator[tuple[int, Any]]) -> None:
        channel, batch_size = channel_of(loader._group), loader.batch_size or 1
        self._loader, self._counted_batches = loader, counted_batches
        self._starts = count(channel.rank * batch_size, channel.size * batch_size)
        self.positions: range | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        # A batch that fails to load has had its turn too.
        self.positions, start = None, next(self._starts)
        samples, batch = next(self._counted_batches)
        self.positions = self._loader.positions = range(start, start + samples)
        note_reading(self)
        return batch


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


def _with_count(collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[int, Any]:
    return len(samples), collate(samples)
