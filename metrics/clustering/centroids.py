"""Scores that compare the spread around the clusters' centroids with the distances between those.

NumPy adds on one thread, and the rows come in the order of their values. No matrix product is used, since
its last bits depend on the number of threads.
"""

import math

import numpy as np

from ..core.partial_results import warn_of_result
from .base import ClusteringScore

# Centroids that are closer than this share of their clusters' spread differ by rounding alone.
_ROUNDING = 1e-12
_ELEMENTS_IN_CACHE = 1 << 16


class _Geometry:
    """Of the clusters.

    Attributes:
        sizes: How many samples each has.
        centroids: A column for each. They are measured from one sample, so an offset costs no digits.
        squares: For each, its samples' squared distances from its centroid.
    """

    def __init__(self, features: np.ndarray, clusters: list[np.ndarray]) -> None:
        self.sizes = np.array([len(rows) for rows in clusters])
        origins, means, self.squares = zip(*(_measured(features, rows) for rows in clusters), strict=True)
        self.centroids = np.hstack(origins) - origins[0] + np.hstack(means)


class CalinskiHarabaszScore(ClusteringScore):
    """The Calinski-Harabasz score: the variance between clusters over that within them. Higher is better.

    ::

        (sum of squares between clusters / (k - 1)) / (sum of squares within clusters / (N - k))

    It takes ``(features, labels)`` of the shapes (N, D) and (N,), with k different labels, and gives a float.
    If the samples of each cluster are all equal, the result is 1, as in scikit-learn, with a warning. It
    keeps all samples, and does not need scikit-learn. The :doc:`catalogue </reference/catalogue>` has the
    rules that the clustering scores share.

    >>> metric = CalinskiHarabaszScore()
    >>> metric.update(([[0.0], [2.0], [10.0], [12.0]], [0, 0, 1, 1]))
    >>> metric.compute()
    50.0

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
    """

    def _score(self, features: np.ndarray, clusters: list[np.ndarray]) -> float:
        found = _Geometry(features, clusters)
        if not (within := math.fsum(map(np.sum, found.squares))):
            warn_of_result(
                f"{type(self).__name__} is 1 by convention, since the samples of each cluster are all equal",
                stacklevel=4,
            )
            return 1.0
        count = int(found.sizes.sum())
        center = (found.centroids * found.sizes).sum(1, keepdims=True) / count
        between = math.fsum(found.sizes * _squared_lengths(found.centroids - center))
        return between * (count - len(clusters)) / (within * (len(clusters) - 1))


class DaviesBouldinScore(ClusteringScore):
    """The Davies-Bouldin score: the spread of clusters over their separation. Lower is better.

    ::

        mean over clusters i of the largest (sᵢ + sⱼ) / |cᵢ - cⱼ|

    c is a cluster's centroid, and s is the mean distance of its samples from there.

    It takes ``(features, labels)`` of the shapes (N, D) and (N,), and gives a float. A pair of clusters with
    the same centroid is skipped, as in scikit-learn, with a warning. It keeps all samples, and does not need
    scikit-learn. The :doc:`catalogue </reference/catalogue>` has the rules that the clustering scores share.

    >>> metric = DaviesBouldinScore()
    >>> metric.update(([[0.0], [2.0], [10.0], [12.0]], [0, 0, 1, 1]))
    >>> metric.compute()
    0.2

    Args:
        check_compute_fn: Has no effect. It is accepted so that code written for ignite runs.
    """

    def _score(self, features: np.ndarray, clusters: list[np.ndarray]) -> float:
        found = _Geometry(features, clusters)
        spreads = np.array([np.sqrt(squares).sum() for squares in found.squares]) / found.sizes
        worst, coincide = [], False
        for centroid, spread in zip(found.centroids.T, spreads, strict=True):
            distances, both = np.sqrt(_squared_lengths(found.centroids - centroid[:, None])), spread + spreads
            is_same = distances <= _ROUNDING * both
            coincide |= np.count_nonzero(is_same) > 1
            worst.append((both / np.where(is_same, math.inf, distances)).max())
        if coincide:
            warn_of_result(
                f"{type(self).__name__} passes over clusters that have the same centroid, so it makes them "
                "look better than they are. SilhouetteScore does not.",
                stacklevel=4,
            )
        return math.fsum(worst) / len(worst)


def _measured(features: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A cluster's first point, the way from there to its centroid, and the squared distances from that."""
    origin = features[rows[0], :, None].astype(np.float64)
    step, blocks, total = max(_ELEMENTS_IN_CACHE // len(origin), 1), [], np.zeros_like(origin)
    for start in range(0, len(rows), step):
        blocks.append(block := features.take(rows[start : start + step], 0).T.astype(np.float64, "C"))
        # Measured from one of them, equal points have no spread at all.
        block -= origin
        total += block.sum(1, keepdims=True)
    mean = total / len(rows)
    return origin, mean, np.concatenate([_squared_lengths(np.subtract(each, mean, each)) for each in blocks])


def _squared_lengths(columns: np.ndarray) -> np.ndarray:
    """It changes the array."""
    return np.square(columns, columns).sum(0)
