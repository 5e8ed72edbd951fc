"""Warns of samplers that make an evaluation count samples twice, or not at all."""

import warnings
import weakref
from typing import Any

from torch.utils.data import DistributedSampler

_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()


def warn_if_padded(loader: Any) -> None:
    """Warns once for each sampler."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    if not isinstance(sampler, DistributedSampler) or sampler in _warned:
        return
    samples = len(sampler.dataset)  # pyright: ignore[reportArgumentType]
    if surplus := sampler.total_size - samples:
        _warned.add(sampler)
        warnings.warn(
            f"{type(sampler).__name__} {'repeats' if surplus > 0 else 'drops'} {abs(surplus)} of the "
            f"{samples} samples to give {sampler.num_replicas} ranks equal shares, which skews the metrics. "
            "Use instep.distributed.eval_loader, which gives each sample exactly once.",
            stacklevel=1,
        )
