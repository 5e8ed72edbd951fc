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
    """A loader that gives each rank its share of every global batch, on that rank's device.

    The global batches depend on ``seed`` and the epoch alone, and shares differ by at most one. A short
    last batch is dropped. Each pass over the loader is a new epoch. ``options`` are those of DataLoader.

    >>> [batch.tolist() for batch in train_loader(range(9), batch_sampler=[[4, 2], [8, 0, 1]])]
    [[4, 2], [8, 0, 1]]

    Args:
        dataset: One with indices, which is shuffled, or a stream, which is read in its own order.
        batch_size: The global one. It may be left out with ``batch_sampler``, and with a sharded stream
            whose items are batches already.
        sampler: Gives the global order in place of the shuffle. It is drawn under generators that are
            seeded from ``seed`` and the epoch.
        batch_sampler: Likewise gives the global batches.
        sharded: Each rank holds its own part of the data already. A pass ends on all ranks when the first
            runs out, so all ranks must iterate the loader together.
        device: Where batches go, if not to the rank's device.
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
