"""How other libraries' loaders repeat or drop samples, to give all ranks equal shares."""

import weakref
from collections.abc import Sized
from typing import Any

from torch.utils.data import DistributedSampler

CURE = "Use instep.distributed.eval_loader, which gives each sample exactly once."

warned_of: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The loaders and samplers that have had their one warning."""


def sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def shuffles(loader: Any) -> bool:
    """All of torch's random samplers have this attribute."""
    return hasattr(sampler_of(loader), "generator")


def untold_padding(loader: Any) -> str | None:
    """None also if an Engine's evaluation has warned of it."""
    sampler = sampler_of(loader)
    if any(each is loader or each is sampler for each in warned_of):
        return None
    return samplers_padding(sampler, True) or accelerates_padding(loader, True)


def samplers_padding(sampler: Any, repeats_count: bool) -> str | None:
    # Those of our own loaders are of that type in name only, and have no total_size.
    if not (isinstance(sampler, DistributedSampler) and hasattr(sampler, "total_size")):
        return None
    samples = len(sampler.dataset)  # pyright: ignore[reportArgumentType]
    if not (surplus := sampler.total_size - samples) or (surplus > 0 and not repeats_count):
        return None
    return (
        f"{type(sampler).__name__} {'repeats' if surplus > 0 else 'drops'} {abs(surplus)} of the "
        f"{samples} samples to give {sampler.num_replicas} ranks equal shares"
    )


def accelerates_padding(loader: Any, repeats_count: bool) -> str | None:
    if type(loader).__name__ == "DataLoaderDispatcher":
        return _dispatchers_padding(loader, repeats_count)
    parts = (getattr(loader, name, None) for name in ("batch_sampler", "sampler", "dataset"))
    shard: Any = next((each for each in parts if type(each).__module__ == "accelerate.data_loader"), None)
    if getattr(shard, "num_processes", 1) == 1:
        return None
    if not (shard.drop_last or (repeats_count and getattr(shard, "even_batches", True))):
        return None
    verb = "drops" if shard.drop_last else "repeats"
    if not (shard.batch_size and isinstance(whole := getattr(shard, "dataset", loader.dataset), Sized)):
        return f"accelerate's loader {verb} samples where the ranks' shares are unequal"
    step = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
    if not (count := (len(whole) if shard.drop_last else -len(whole)) % step):
        return None
    return f"accelerate's loader {verb} {count} of the {len(whole)} samples to give the ranks equal shares"


def _dispatchers_padding(loader: Any, repeats_count: bool) -> str | None:
    """accelerate's choice for a stream: rank 0 reads it, and cuts each batch into equal parts."""
    ranks = getattr(getattr(loader, "state", None), "num_processes", 1)
    divides = isinstance(loader.dataset, Sized) and len(loader.dataset) % ranks == 0
    if ranks == 1 or divides or not repeats_count:
        return None
    return "accelerate's loader repeats samples if the ranks cannot share its last batch equally"
