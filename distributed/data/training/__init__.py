"""`train_loader`: global batches that do not depend on the number of ranks."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset

from ....common.arguments import check_int
from ...discovery import GroupLike
from ..loader import Device, check_options, is_stream
from .indexed import IndexedLoader
from .loader import TrainLoader
from .orders import SampledOrder, ShuffledOrder, refuse_splitting
from .streams import StreamLoader


def train_loader(
    dataset: Dataset[Any] | Iterable[Any],
    batch_size: int | None = None,
    seed: int = 0,
    *,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Iterable[Iterable[Any]] | None = None,
    sharded: bool = False,
    device: Device = None,
    group: GroupLike = None,
    **options: Any,
) -> TrainLoader:
    """Returns a DataLoader that gives each rank its share of every global batch.

    The global batches depend only on ``seed`` and the epoch, so they are the same at any world size. The
    ranks' shares differ by at most one sample. A short last batch is dropped, also in one process.

    Each pass over the loader is a new epoch, even one that only peeks at a batch. If some ranks peek and
    others do not, call ``loader.set_epoch(n)`` on all of them afterwards. ``loader.sampler.set_epoch`` does
    the same, so ignite's ``setup_common_training_handlers`` takes ``train_sampler=loader.sampler``. As with
    ``DistributedSampler``, that call also applies to an iterator that has not given a batch yet.

    ``loader.state_dict()`` holds the position, in the middle of an epoch too, and ``load_state_dict`` makes
    the next pass continue from there. Unless the data is sharded, the state loads at any world size.
    `Checkpoint` with ``resume=True`` saves and loads it for you.

    >>> loader = train_loader(range(10), batch_size=4)
    >>> [len(batch) for batch in loader]
    [4, 4]
    >>> [batch.tolist() for batch in train_loader(range(9), batch_sampler=[[4, 2], [8, 0, 1]])]
    [[4, 2], [8, 0, 1]]

    Args:
        dataset: A data set with indices, which is shuffled, or a stream (any other iterable), which is read
            in its own order. It must be the same on all ranks, unless ``sharded`` is true.
        batch_size: The number of samples in one step, over all ranks. It must be at least the number of
            ranks. Leave it out with ``batch_sampler``, or for a sharded stream whose items are batches.
        seed: Decides the order and the random augmentation. Pass the same seed on all ranks.
        sampler: Gives the global order, in place of the shuffle. Write it as for one process.
        batch_sampler: Gives the global batches, in the same way.
        sharded: Each rank already holds its own part of the data. A pass ends on all ranks when the first
            runs out, so all ranks must iterate the loader together, and it has no ``len``.
        device: Where batches go. The default is the rank's device.
        group: The ranks that share the data. The default is `world`.
        **options: Other arguments of DataLoader, such as ``num_workers`` and ``collate_fn``. The loader
            chooses the samples itself, so it refuses ``shuffle``, ``drop_last``, ``generator`` and
            ``in_order``.

    Raises:
        ValueError: The data has fewer samples than one batch, or the sampler splits it by rank and
            ``sharded`` is false.
    """
    check_options("train_loader", dataset, batch_size, options)
    options |= {
        "seed": check_int("seed", seed, minimum=0),
        "sharded": sharded,
        "device": device,
        "group": group,
    }
    if batch_size is None and batch_sampler is None and not (sharded and is_stream(dataset)):
        raise TypeError("train_loader needs batch_size, unless it has a batch_sampler or a sharded stream")
    given = batch_sampler if sampler is None else sampler
    if given is None:
        if is_stream(dataset):
            return StreamLoader(dataset, batch_size, **options)
        return IndexedLoader(dataset, batch_size, ShuffledOrder(len(dataset)), **options)  # pyright: ignore[reportArgumentType]

    if sampler is not None and batch_sampler is not None:
        raise TypeError("train_loader takes sampler= or batch_sampler=, and not both")
    if is_stream(dataset):
        raise TypeError(f"A sampler gives indices, but {type(dataset).__name__} is a stream, which has none")
    if not sharded:
        refuse_splitting(given)
    return IndexedLoader(dataset, batch_size, SampledOrder(given, gives_batches=sampler is None), **options)
