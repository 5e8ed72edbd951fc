"""The silhouette, with scikit-learn's options."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...common.arguments import check_int, identity
from ...common.optional import require
from ...distributed.discovery import GroupLike
from ..core.metric import Device
from ..core.overrides import warn_of_unused_hooks
from .base import ClusteringScore
from .pairwise import mean_silhouette

_EUCLIDEAN = ("euclidean", "l2", "nan_euclidean")
_OF_DRAWING = ("sample_size", "random_state")
_OF_SPLITTING = ("n_jobs", "working_memory")
_ROUNDING = 1e-6


class SilhouetteScore(ClusteringScore):
    """The mean silhouette coefficient of a clustering, from -1 to 1. Higher is better.

    ::

        mean((b - a) / max(a, b))

    a is a sample's mean distance from the rest of its cluster, and b is its mean distance from the nearest
    other cluster.

    It takes ``(features, labels)`` of the shapes (N, D) and (N,), and gives a float. It needs scikit-learn.
    The :doc:`catalogue </reference/catalogue>` has the rules that the clustering scores share.

    >>> metric = SilhouetteScore()
    >>> metric.update(([[0.0], [0.0], [3.0], [4.0]], [0, 0, 1, 1]))
    >>> round(metric.compute(), 4)
    0.8542

    It keeps all samples, and its time grows with N². On many features it is slower than scikit-learn, because
    it avoids a matrix product whose rounding depends on the number of threads.

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
        silhouette_kwargs: Arguments of ``sklearn.metrics.silhouette_score``, the same on all ranks.
            ``sample_size`` draws from the samples in the order of their values, and ``random_state`` is 0
            unless it is given, so all ranks and all calls draw the same samples. With
            ``metric="precomputed"``, a sample's features are its distances from all samples, and the rows may
            come in any order.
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
        warn_of_unused_hooks(self, "_silhouette_score")
        self._silhouette_kwargs = _checked({} if silhouette_kwargs is None else silhouette_kwargs)
        # Ranks do not compare a dict, but they do its entries.
        self._metric_identity.collections.pop("silhouette_kwargs", None)
        self._metric_identity.arguments.pop("silhouette_kwargs", None)
        for name in sorted(self._silhouette_kwargs.keys() - _OF_SPLITTING):
            self._metric_identity.note_argument(f"silhouette_kwargs[{name!r}]", self._silhouette_kwargs[name])
        super().__init__(output_transform, check_compute_fn, device, skip_unrolling, group=group)

    def _rows_to_score(self, rows: np.ndarray) -> np.ndarray:
        if (size := self._silhouette_kwargs.get("sample_size")) is None:
            return rows
        return np.random.RandomState(self._silhouette_kwargs["random_state"]).permutation(rows)[:size]

    def _score(self, features: np.ndarray, clusters: list[np.ndarray]) -> float:
        points, sizes = features[np.concatenate(clusters)], np.array([*map(len, clusters)])
        options = {name: value for name, value in self._silhouette_kwargs.items() if name not in _OF_DRAWING}
        metric = options.pop("metric", "euclidean")
        if metric == "precomputed":
            points = _among_themselves(points)
        elif points.dtype != bool:
            points = points.astype(np.float64)
        if metric in _EUCLIDEAN:
            metric = "sqeuclidean" if options.pop("squared", False) else "euclidean"
        # scikit-learn would make these two by a matrix product.
        if metric in ("euclidean", "cosine") and options.keys() <= set(_OF_SPLITTING):
            return mean_silhouette(points.astype(np.float64, copy=False), sizes, by_cosine=metric == "cosine")
        labels = np.arange(len(sizes)).repeat(sizes)
        return float(_scikit_learn().silhouette_score(points, labels, metric=metric, **options))


def _among_themselves(distances: np.ndarray) -> np.ndarray:
    """The square matrix of these rows' samples. A sample's own column is where its distance is least.

    Equal samples have equal columns, so it does not matter which of those they get.
    """
    columns = distances.argmin(1)
    _, firsts, which = np.unique(columns, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[which] != np.arange(len(columns)))
    twins = distances[repeats], distances[firsts[which[repeats]]]
    if not np.allclose(*twins, rtol=0, atol=_ROUNDING * distances.max()):
        raise ValueError(
            "SilhouetteScore knows a row of precomputed distances by the place of its 0, but unlike rows "
            "have their least distance in one place. Give each row its distances from all samples of all "
            "batches, with 0 only for itself and its equals."
        )
    return distances[:, columns]


def _scikit_learn() -> Any:
    return require("sklearn.metrics", feature="SilhouetteScore", install="pip install scikit-learn")


def _checked(kwargs: Any) -> dict[str, Any]:
    """A copy, with a seed that is a number if there is anything to draw."""
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"silhouette_kwargs must be a dict, got {kwargs!r:.80}")
    options = dict(kwargs)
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
