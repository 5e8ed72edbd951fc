"""What the scores of a clustering have in common: they keep the features, and need two clusters or more."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch, Inputs, shapes_of
from ..core.metric import Device, Metric, Terms, Totals
from ..core.partial_results import warn_of_result
from ..core.settings import COMPUTE_FN
from ..core.state import State
from ..core.tensors import unpack_pair
from ..statistics import Count, Invalid, Samples, Statistic

_KEYS = ("features", "labels")


class _ClusteredBatch(Batch):
    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        features, labels = self.tensors
        # Only NaN and the infinities survive a product with 0, and a sum finds them faster than isfinite.
        is_bad = (features * 0).sum(1).isnan() | labels.isnan()
        return {"count": Count(len(labels)), "bad": Invalid(is_bad, "samples with NaN or an infinity")}


@dataclass(frozen=True)
class _Clustered(Inputs):
    """``(features, labels)`` of the shapes (N, D) and (N,), or a dict with those keys."""

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        if type(output) is not tuple and isinstance(output, Mapping):
            if not all(key in output for key in _KEYS):
                raise ValueError(f"Expected the keys {list(_KEYS)}, but the output has {list(output)}")
            output = tuple(output[key] for key in _KEYS)
        return unpack_pair(output)

    def check(self, *tensors: torch.Tensor) -> str:
        features, labels = tensors
        if features.ndim != 2 or labels.shape != features.shape[:1] or not features.shape[1]:
            raise ValueError(
                f"features and labels must have the shapes (N, D) and (N,), got {shapes_of(*tensors)}"
            )
        return f"{features.shape[1]} features of {features.dtype} and labels of {labels.dtype}"

    def read(self, *tensors: torch.Tensor) -> Batch:
        return _ClusteredBatch(*tensors)


class ClusteringScore(Metric):
    """A subclass writes `_score`."""

    required_output_keys = _KEYS
    inputs = _Clustered()
    terms_are_per_sample = True
    compute_fn = COMPUTE_FN
    _unfit_for = ("Weighted", "per_sample")

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = True,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: Batch) -> Terms:
        return {"samples": Samples(*batch.tensors)}

    def formula(self, total: Totals) -> float:
        features, labels = total.samples
        labels = labels.double() if labels.is_floating_point() else labels
        names, clusters = np.unique(labels.numpy(), return_inverse=True)
        if not 1 < len(names) < len(clusters):
            found = "all are in one" if len(names) == 1 else "each is a cluster of its own"
            warn_of_result(
                f"{type(self).__name__} is NaN: it needs at least 2 clusters and more samples than clusters, "
                f"but of its {len(clusters)} samples {found}",
                stacklevel=3,
            )
            return math.nan
        return self._score(features, clusters)

    def _score(self, features: torch.Tensor, clusters: np.ndarray) -> float:
        """The rows are in the order of their values, and the clusters are numbered from 0 without gaps."""
        raise NotImplementedError

    def _load_ignites(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        """ignite keeps the samples too, so nothing is lost."""
        if not all({"_predictions", "_targets"} <= each.keys() for each in by_rank):
            raise ValueError(f"No {type(self).__name__} saved this state, which has {list(by_rank[0])}")
        state = State()
        for each in by_rank:
            for features, labels in zip(each["_predictions"], each["_targets"], strict=True):
                # It has squeezed a single feature.
                tensors = (features[:, None] if features.ndim == 1 else features).cpu(), labels.cpu()
                state.layout, batch = self.inputs.check(*tensors), self.inputs.read(*tensors)
                state.add({**batch.common_terms, **self.terms(batch)})
        self._start_from(State(restored=state.snapshot(with_restored=False) if state.layout else None))
