"""`eval_loader`: each sample once, in batches that do not depend on the number of ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from ...common.arguments import check_int
from ...common.generators import forked_generators, generator_states
from ..discovery import GroupLike, channel_of
from . import checks, monai
from .fingerprints import fingerprint
from .loader import Device, RankLoader, check_options, is_stream
from .positions import note_reading
from .seeding import SeededIndices


def eval_loader(
    dataset: Dataset[Any],
    batch_size: int,
    *,
    sharded: bool = False,
    device: Device = None,
    group: GroupLike = None,
    **options: Any,
) -> "EvalLoader":
    """Returns a DataLoader that gives each sample to exactly one rank, with no padding.

    It hands out whole batches in turn: batch k goes to rank k modulo the world size. A model's outputs
    change in their last bits with the other samples of a batch, and this way the batches are the same at
    any world size. Some ranks get fewer batches than others, or none, which `evaluate` allows for.

    ``loader.positions`` is the ``range`` of indices that the latest batch has in the data set, or in the
    whole stream. Workers that load ahead make no difference to it. It is None before the first batch, and if
    the data is sharded over several ranks. `EpochMetric` with ``order="dataset"`` finds the positions by
    itself, from the pass that last gave this rank a batch.

    >>> loader = eval_loader(list("abcde"), batch_size=2)
    >>> [list(loader.positions) for batch in loader]
    [[0, 1], [2, 3], [4]]

    Args:
        dataset: A data set with indices, or a stream (any other iterable). It must be the same on all ranks,
            unless ``sharded`` is true. Every rank reads the whole of a stream, in at most one worker, and
            keeps its own batches.
        batch_size: The number of samples that one rank gets at a time. For `train_loader` it is global.
        sharded: Each rank already holds its own part of the data, and takes all of it.
        device: Where batches go. The default is the rank's device.
        group: The ranks that share the data. The default is `world`.
        **options: Other arguments of DataLoader, such as ``num_workers`` and ``collate_fn``. The loader
            chooses the samples itself, so it refuses ``shuffle``, ``sampler``, ``batch_sampler``,
            ``drop_last``, ``generator`` and ``in_order``.
    """
    check_options("eval_loader", dataset, check_int("batch_size", batch_size, minimum=1), options)
    options |= {"sharded": sharded, "device": device, "group": group}
    if is_stream(dataset):
        return _StreamLoader(dataset, batch_size, **options)
    batches = _DealtBatches(len(dataset), batch_size, sharded, group)  # pyright: ignore[reportArgumentType]
    return _IndexedLoader(dataset, batch_size, batch_sampler=batches, **options)


class EvalLoader(RankLoader, ABC):
    """What `eval_loader` returns.

    Attributes:
        positions: Where in the data set the samples of the latest batch are. None before the first, and
            where the data is sharded over several ranks.
    """

    _name = "eval_loader"
    batch_size: int  # pyright: ignore[reportIncompatibleVariableOverride]
    positions: range | None = None

    def __init__(self, dataset: Any, batch_size: int, /, **options: Any) -> None:
        super().__init__(dataset, batch_size, **options)
        vars(self)["sampler"] = _AlreadySplit(dataset)
        if not self._is_sharded:
            self._facts[checks.batch_size(self._name)] = batch_size
            if not is_stream(dataset):
                self._facts |= checks.about_dataset(self._name, dataset, must_be_same_split=True)

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        self._assume(self._facts)
        return _Pass(self, self._counted_batches())

    @abstractmethod
    def _counted_batches(self) -> Iterator[tuple[int, Any]]:
        """Each batch, after its number of samples."""

    def _spare_batches(self) -> list[Any]:
        """For a rank that is dealt none: the first batch, if it can load that."""
        return []


class _IndexedLoader(EvalLoader):
    def _counted_batches(self) -> Iterator[tuple[int, Any]]:
        dealt: Any = self.batch_sampler
        transforms = [] if self.num_workers else monai.random_transforms(self.dataset)

        def before_loading(indices: SeededIndices) -> int:
            monai.seed(transforms, indices.entropy)
            return len(indices)

        return zip(map(before_loading, dealt), self._load_by_index(), strict=True)

    def _spare_batches(self) -> list[Any]:
        whole = DataLoader(self.dataset, self.batch_size, collate_fn=self.collate_fn)
        with forked_generators(generator_states()):
            return list(map(self._on_device, islice(whole, 1)))


class _StreamLoader(EvalLoader):
    def __len__(self) -> int:
        raise TypeError("An eval_loader of a stream has no length")

    def _counted_batches(self) -> Iterator[tuple[int, Any]]:
        # A worker process cannot look up its rank.
        turn = _turn(self._is_sharded, self._group)
        read = partial(_deal_stream, batch_size=self.batch_size, turn=turn, collate=self.collate_fn)
        return filter(self._is_batch, self._load_stream(read))

    def _is_batch(self, item: Any) -> bool:
        if isinstance(item, dict) and not self._is_sharded:
            self._assume(item)
        return not isinstance(item, dict)


class _Pass:
    """One pass over an `EvalLoader`. It counts here, since workers load ahead of what is handed out."""

    def __init__(self, loader: EvalLoader, counted_batches: Iterator[tuple[int, Any]]) -> None:
        channel = channel_of(loader._group)
        self._loader, self._counted_batches = loader, counted_batches
        self._starts = count(channel.rank * loader.batch_size, channel.size * loader.batch_size)
        self._knows_positions = channel.size == 1 or not loader._is_sharded
        self._share = loader._new_share()
        self.positions: range | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        # A batch that fails to load has had its turn too.
        self.positions, start = None, next(self._starts)
        samples, batch = next(self._counted_batches)
        if self._knows_positions:
            self.positions = self._loader.positions = range(start, start + samples)
            note_reading(self)
        if self._share is not None:
            self._share.note(batch)
        return self._loader._on_device(batch)


class _AlreadySplit(SequentialSampler, DistributedSampler[int]):
    """Nothing draws from it. Its type keeps Lightning from rebuilding the loader with a sampler that pads."""

    def __init__(self, dataset: Any) -> None:
        self.data_source = dataset


class _DealtBatches:
    def __init__(self, samples: int, batch_size: int, sharded: bool, group: GroupLike) -> None:
        self._samples, self._batch_size, self._is_sharded, self._group = samples, batch_size, sharded, group

    def _own(self) -> range:
        first, step = _turn(self._is_sharded, self._group)
        return range(first, math.ceil(self._samples / self._batch_size), step)

    def __len__(self) -> int:
        return len(self._own())

    def __iter__(self) -> Iterator[SeededIndices]:
        for index in self._own():
            start = index * self._batch_size
            yield SeededIndices(range(start, min(start + self._batch_size, self._samples)), entropy=[index])


def _turn(sharded: bool, group: GroupLike) -> tuple[int, int]:
    """This rank's first batch, and the step to its next."""
    channel = channel_of(group)
    return (0, 1) if sharded else (channel.rank, channel.size)


def _deal_stream(
    stream: Any, batch_size: int, turn: tuple[int, int], collate: Callable[[list[Any]], Any]
) -> Iterator[Any]:
    """This rank's counted batches. Among them, in dicts, is what every rank must find in the stream."""
    monai.seed(monai.random_transforms(stream), [0])
    remaining, total = iter(stream), 0
    for index, samples in enumerate(iter(lambda: list(islice(remaining, batch_size)), [])):
        if index == 0:
            yield {checks.first_batch("eval_loader"): f"samples with the digest {fingerprint(samples)}"}
        if index % turn[1] == turn[0]:
            yield len(samples), collate(samples)
        total += len(samples)
    yield {checks.length("eval_loader"): f"{total} samples"}
