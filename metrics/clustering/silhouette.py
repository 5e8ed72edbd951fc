"""The silhouette, by scikit-learn, over distances whose bits do not depend on the number of threads."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ...common.arguments import check_int, identity
from ...common.optional import require
from ...distributed.discovery import GroupLike
from ..core.metric import Device
from ..row_sums import sum_each_sample
from .base import ClusteringScore

_EUCLIDEAN = ("euclidean", "l2", "nan_euclidean")
_MAY_DIFFER_BY_RANK = ("n_jobs", "working_memory")
# Of distances at a time. scikit-learn would take 1 GiB on each rank.
_MEBIBYTES = 64


class SilhouetteScore(ClusteringScore):
    """The mean over samples of (b - a) / max(a, b), from -1 to 1. Higher is better. It needs scikit-learn.

    a is a sample's mean distance from the rest of its cluster, and b that from the nearest other cluster.
    Takes ``(features, labels)`` of the shapes (N, D) and (N,), or a dict with those keys. Labels are any
    numbers. With one cluster, or one for each sample, the result is NaN and it warns. NaN or an infinity
    among the inputs makes ``compute`` raise.

    It keeps the samples, and every rank computes with all of them, in a time that grows with N².

    >>> metric = SilhouetteScore()
    >>> metric.update(([[0.0], [0.0], [3.0], [4.0]], [0, 0, 1, 1]))
    >>> round(metric.compute(), 4)
    0.8542

    Args:
        check_compute_fn: Has no effect.
        silhouette_kwargs: For ``sklearn.metrics.silhouette_score``, and the same on all ranks.
            ``sample_size`` draws from the samples in the order of their values, and ``random_state`` is 0
            unless it is given. So all ranks and all calls draw alike. ``metric="precomputed"`` is refused.
    """

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = True,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        silhouette_kwargs: Mapping[str, Any] | None = None,
        *,
        group: GroupLike = None,
    ) -> None:
        _scikit_learn()
        self._silhouette_kwargs = _checked({} if silhouette_kwargs is None else silhouette_kwargs)
        # Ranks do not compare a dict, but they do its entries.
        self._metric_identity.collections.pop("silhouette_kwargs", None)
        self._metric_identity.arguments.pop("silhouette_kwargs", None)
        for name in sorted(self._silhouette_kwargs.keys() - _MAY_DIFFER_BY_RANK):
            self._metric_identity.note_argument(f"silhouette_kwargs[{name!r}]", self._silhouette_kwargs[name])
        super().__init__(output_transform, check_compute_fn, device, skip_unrolling, group=group)

    def _score(self, features: torch.Tensor, clusters: np.ndarray) -> float:
        points = features.double()
        options = {"metric": "euclidean", "working_memory": _MEBIBYTES} | self._silhouette_kwargs
        # scikit-learn makes these by a matrix product. Their equivalents go to SciPy, pair by pair.
        if options["metric"] in _EUCLIDEAN:
            options["metric"] = "sqeuclidean" if options.pop("squared", False) else "minkowski"
        elif options["metric"] == "cosine":
            points, options["metric"] = _directions(points), "sqeuclidean"
        return float(_scikit_learn().silhouette_score(points.numpy(), clusters, **options))


def _scikit_learn() -> Any:
    return require("sklearn.metrics", feature="SilhouetteScore", install="pip install scikit-learn")


def _checked(kwargs: Any) -> dict[str, Any]:
    """A copy, with a seed that is a number if there is anything to draw."""
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"silhouette_kwargs must be a dict, got {kwargs!r:.80}")
    options = dict(kwargs)
    if options.get("metric") == "precomputed":
        raise ValueError(
            "SilhouetteScore sorts its rows, which would then not fit the columns of precomputed distances. "
            'Give it the features, or use EpochMetric(sklearn.metrics.silhouette_score, order="dataset").'
        )
    if options.get("metric") == "mahalanobis" and "VI" not in options:
        warnings.warn(
            "scikit-learn inverts the covariance in a way whose last bits depend on the number of threads. "
            'Give SilhouetteScore that inverse, as "VI" in silhouette_kwargs.',
            stacklevel=3,
        )
    seed = options.pop("random_state", None)
    if options.get("sample_size") is not None:
        check_int("sample_size", options["sample_size"], 3)
        if isinstance(seed, np.random.RandomState):
            seed = copy.deepcopy(seed).randint(2**31)
        options["random_state"] = 0 if seed is None else check_int("random_state", seed, 0)
    return options


def _directions(points: torch.Tensor) -> torch.Tensor:
    """Unit vectors, whose squared distances are twice the cosine distances. The score has no unit."""
    lengths = torch.from_numpy(np.sqrt(sum_each_sample(points * points).numpy()))[:, None]
    zeros = (lengths == 0).nonzero()[:, 0]
    # scikit-learn puts a zero at right angles to all the others, so each gets an axis of its own.
    axes = points.new_zeros(len(points), len(zeros))
    axes[zeros] = torch.eye(len(zeros), dtype=points.dtype, device="cpu")
    return torch.cat([points / lengths.masked_fill(lengths == 0, 1), axes], 1)
