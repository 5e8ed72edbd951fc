"""Notices replicas whose weights have come apart, whatever the cause, from a sample of them."""

import warnings
from collections.abc import Container, Iterable, Mapping, Sequence

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ..errors import name_ranks
from ..exchange.wire import digest
from .parameters import replicated

_VALUES_PER_PARAMETER = 32


def sample_weights(models: Mapping[str, Module], replicas: Iterable[Module]) -> dict[str, str]:
    """A digest for each model, of what it shares with the replicas. The rest may differ on purpose."""
    bare = (each.module if isinstance(each, DistributedDataParallel) else each for each in replicas)
    shared = {each for model in bare for _, each in replicated(model, model.named_parameters())}
    return sample_among(models, shared)


def sample_among(models: Mapping[str, Module], chosen: Container[torch.Tensor]) -> dict[str, str]:
    """A digest for each model that has any of the chosen parameters."""
    digests = {}
    for name, model in models.items():
        if samples := [sample_of(each) for each in model.parameters() if each in chosen and _is_plain(each)]:
            digests[name] = digest(torch.cat([each.to(samples[0].device) for each in samples]))
    return digests


def warn_of_drift(by_rank: Sequence[Mapping[str, str]]) -> None:
    for name, first in by_rank[0].items():
        if apart := [rank for rank, digests in enumerate(by_rank) if digests.get(name, first) != first]:
            warnings.warn(
                f"The weights of {name} on {name_ranks(apart)} differ from rank 0's, so the result "
                "depends on which rank gets which sample. After parallelize, do alike on every rank whatever "
                "changes them: load the same weights, set the same learning rates and skip the same steps.",
                stacklevel=1,
            )
            return


def _is_plain(parameter: torch.Tensor) -> bool:
    return type(parameter) is torch.nn.Parameter and parameter.is_floating_point() and not parameter.is_meta


def sample_of(parameter: torch.Tensor) -> torch.Tensor:
    values = parameter.detach().to_dense().flatten()
    # An odd step does not keep to one column of a matrix whose width is a power of two.
    return values[:: len(values) // _VALUES_PER_PARAMETER | 1].float()
