"""Warns of loaders that make an evaluation count samples twice, or not at all."""

import warnings
from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler

from ..discovery import GroupLike, channel_of
from .evaluation import EvalLoader
from .fingerprints import fingerprint, varies
from .padding import CURE, accelerates_padding, sampler_of, samplers_padding, warned_of
from .training import TrainLoader


def warn_if_padded(loader: Any, repeats_count: bool = True) -> None:
    """For an engine that may yet be a trainer, where a dropped batch or a weighted sampler is meant."""
    sampler = _sampler_of(loader)
    _warn_once(sampler, samplers_padding(sampler, repeats_count))
    _warn_once(loader, accelerates_padding(loader, repeats_count))


def warn_if_miscounting(loader: Any, repeats_count: bool) -> None:
    """Without ``repeats_count``, only a loader that loses samples is warned of."""
    warn_if_padded(loader, repeats_count)
    if isinstance(loader, TrainLoader):
        _warn_once(loader, loader._miscounting())
    elif isinstance(loader, DataLoader):
        _warn_once(loader, _dropped_batch(loader) or _replacement(_sampler_of(loader)))


def warn_if_split_wider(loader: Any, group: GroupLike, scored_in: Iterable[GroupLike]) -> None:
    """For an evaluation by ``group``, whose metrics add up their samples in the groups ``scored_in``.

    Either shows that the loader's other ranks evaluate too, if it is as large as the loader's.
    """
    if not isinstance(loader, EvalLoader | TrainLoader) or loader._is_sharded:
        return
    dealt_to, own = channel_of(loader._group).size, channel_of(group).size
    if own >= dealt_to:
        return
    if (sizes := [channel_of(each).size for each in scored_in]) and max(sizes) < dealt_to:
        _warn_once(
            loader,
            f"{loader._name} splits its samples among {dealt_to} ranks, but this evaluation scores "
            f"only the share of {max(sizes)} of them",
            f"Give {loader._name} the same group= as the evaluation. If every rank is meant to score its "
            "own share, pass group= to the metrics only, and not to evaluate or Validation.",
        )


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


def _warn_once(culprit: Any, fault: str | None, cure: str = CURE) -> None:
    if fault is None:
        return
    # A list cannot be remembered.
    with suppress(TypeError):
        if culprit in warned_of:
            return
        warned_of.add(culprit)
    warnings.warn(f"{fault}, which skews the metrics. {cure}", stacklevel=1)


def _sampler_of(loader: Any) -> Any:
    return None if isinstance(loader, TrainLoader) else sampler_of(loader)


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
