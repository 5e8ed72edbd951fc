"""Warns of loaders that make an evaluation count samples twice, or not at all."""

import warnings
import weakref
from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from .evaluation import EvalLoader
from .fingerprints import fingerprint, varies
from .training import TrainLoader

_CURE = "Use instep.distributed.eval_loader, which gives each sample exactly once."

_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()


def warn_if_padded(loader: Any, repeats_count: bool = True) -> None:
    """For an engine that may yet be a trainer, where a dropped batch or a weighted sampler is meant."""
    sampler = _sampler_of(loader)
    _warn_once(sampler, _padding(sampler, repeats_count))
    _warn_once(loader, _accelerates_padding(loader, repeats_count))


def warn_if_miscounting(loader: Any, repeats_count: bool) -> None:
    """Without ``repeats_count``, only a loader that loses samples is warned of."""
    warn_if_padded(loader, repeats_count)
    if isinstance(loader, TrainLoader):
        _warn_once(loader, loader._miscounting())
    elif isinstance(loader, DataLoader):
        _warn_once(loader, _dropped_batch(loader) or _replacement(_sampler_of(loader)))


def first_batch_digest(loader: Any, batch: Any) -> str | None:
    """None where equal batches on all ranks would prove nothing."""
    is_dealt = isinstance(loader, EvalLoader | TrainLoader) and not loader._is_sharded
    return None if is_dealt or not varies(batch) else fingerprint(batch)


def warn_if_all_equal(loader: Any, digests: Sequence[str | None]) -> None:
    if len(digests) > 1 and len(set(digests)) == 1 and digests[0] is not None:
        _warn_once(
            loader,
            f"All ranks began with the same batch, so each sample probably counts {len(digests)} times",
            "Use instep.distributed.eval_loader, without sharded=True, which gives each sample to one rank. "
            "If each rank evaluates by itself, pass group=local().",
        )


def _warn_once(culprit: Any, fault: str | None, cure: str = _CURE) -> None:
    if fault is None:
        return
    # A list cannot be remembered.
    with suppress(TypeError):
        if culprit in _warned:
            return
        _warned.add(culprit)
    warnings.warn(f"{fault}, which skews the metrics. {cure}", stacklevel=1)


def _sampler_of(loader: Any) -> Any:
    if isinstance(loader, TrainLoader):
        return None
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def _padding(sampler: Any, repeats_count: bool) -> str | None:
    if not isinstance(sampler, DistributedSampler):
        return None
    samples = len(sampler.dataset)  # pyright: ignore[reportArgumentType]
    if not (surplus := sampler.total_size - samples) or (surplus > 0 and not repeats_count):
        return None
    return (
        f"{type(sampler).__name__} {'repeats' if surplus > 0 else 'drops'} {abs(surplus)} of the "
        f"{samples} samples to give {sampler.num_replicas} ranks equal shares"
    )


def _accelerates_padding(loader: Any, repeats_count: bool) -> str | None:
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


def _dropped_batch(loader: DataLoader[Any]) -> str | None:
    batches = loader.batch_sampler
    if not (isinstance(batches, BatchSampler) and batches.drop_last and batches.batch_size > 1):
        return None
    sized = (len(each) for each in (batches.sampler, loader.dataset) if isinstance(each, Sized))
    if (samples := next(sized, None)) is None:
        return "drop_last=True drops the stream's last batch if that is short"
    lost = samples % batches.batch_size
    return f"drop_last=True drops {lost} of this rank's {samples} samples" if lost else None


def _replacement(sampler: Any) -> str | None:
    if isinstance(sampler, RandomSampler | WeightedRandomSampler) and sampler.replacement:
        return (
            f"{type(sampler).__name__} draws with replacement, and so repeats some samples and loses others"
        )
    return None
