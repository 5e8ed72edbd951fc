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
from ..core.tensors import may_hold_nan, unpack_pair
from ..statistics import Count, Invalid, Samples, Statistic
from ..statistics.flags import NOWHERE
from ..statistics.masks import is_on_host
from ..statistics.row_order import order_of_rows

_KEYS = ("features", "labels")
# Up to here, and down to its inverse, sums of squared distances fit a float64.
_LARGEST_FEATURE = 1e120


class _ClusteredBatch(Batch):
    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        features, labels = self.tensors
        is_sound = is_on_host(features) and math.isfinite(features.sum()) and not may_hold_nan(labels)
        is_bad = NOWHERE if is_sound else ~features.isfinite().all(1) | labels.isnan()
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
        return {"samples": Samples(*batch.tensors, ordered=False)}

    def formula(self, total: Totals) -> float:
        features, labels = total.samples
        rows = self._rows_to_score(order_of_rows(total.samples))
        clusters = _by_label(rows, (labels.double() if labels.is_floating_point() else labels).numpy()[rows])
        if not 1 < len(clusters) < len(rows):
            found = "all are in one" if len(clusters) == 1 else "each is a cluster of its own"
            warn_of_result(
                f"{type(self).__name__} is NaN: it needs at least 2 clusters and more samples than clusters, "
                f"but of its {len(rows)} samples {found}",
                stacklevel=3,
            )
            return math.nan
        if features.dtype == torch.float64:
            self._check_range(float(features.abs().max()))
        # NumPy lacks the narrowest floats.
        is_narrow = features.is_floating_point() and features.element_size() < 4
        return self._score((features.float() if is_narrow else features).numpy(), clusters)

    def _check_range(self, largest: float) -> None:
        if largest and not 1 / _LARGEST_FEATURE < largest < _LARGEST_FEATURE:
            raise ValueError(
                f"{type(self).__name__} cannot square features whose largest is {largest:g}. Scale them all "
                "by one factor."
            )

    def _rows_to_score(self, rows: np.ndarray) -> np.ndarray:
        """Of all the rows, which come in the order of their values."""
        return rows

    def _score(self, features: np.ndarray, clusters: list[np.ndarray]) -> float:
        """Each cluster is the indices of its rows, in an order that depends on the values alone."""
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


def _by_label(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """By rising label. The rows of each keep their order."""
    # NumPy sorts 16 bits many times faster.
    is_narrow = labels.dtype.kind == "i" and labels.min() >= -(2**15) and labels.max() < 2**15
    keys = labels.astype(np.int16) if is_narrow else labels
    keys = keys[order := np.argsort(keys, kind="stable")]
    return np.split(rows[order], np.flatnonzero(keys[1:] != keys[:-1]) + 1)
