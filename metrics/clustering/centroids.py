"""Scores that compare the spread around the clusters' centroids with the distances between those.

Rows are added one after the other, in the order of their values. No matrix product is used, since its
last bits depend on the number of threads.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ..core.partial_results import warn_of_result
from ..row_sums import sum_each_sample
from .base import ClusteringScore

# Centroids that are closer than this share of their clusters' spread differ by rounding alone.
_ROUNDING = 1e-12
_ELEMENTS_IN_CACHE = 1 << 16


@dataclass(frozen=True)
class _Clusters:
    """For each cluster: its size, its centroid, and each sample's squared distance from that.

    Centroids are measured from the first sample, so that an offset of all the features costs no digits.
    """

    sizes: np.ndarray
    centroids: np.ndarray
    squares: list[np.ndarray]

    @staticmethod
    def of(features: torch.Tensor, clusters: np.ndarray) -> "_Clusters":
        sizes, centroids, squares = np.bincount(clusters), [], []
        first = features[0].double().numpy()
        for rows in torch.from_numpy(np.argsort(clusters, kind="stable")).split(sizes.tolist()):
            points = features.index_select(0, rows).double().numpy()
            # Measured from one of them, equal points have no spread at all.
            origin = points[0].copy()
            points -= origin
            mean = points.sum(0) / len(points)
            centroids.append(origin - first + mean)
            squares.append(_squared_distances(points, mean))
        return _Clusters(sizes, np.stack(centroids), squares)


class CalinskiHarabaszScore(ClusteringScore):
    """(squares between clusters / (k - 1)) / (squares within clusters / (N - k)). Higher is better.

    Takes the inputs of `SilhouetteScore`, and all its arguments but the last. It does not need
    scikit-learn. As there, clusters without any spread give 1, and here that warns.

    >>> metric = CalinskiHarabaszScore()
    >>> metric.update(([[0.0], [2.0], [10.0], [12.0]], [0, 0, 1, 1]))
    >>> metric.compute()
    50.0
    """

    def _score(self, features: torch.Tensor, clusters: np.ndarray) -> float:
        found, count = _Clusters.of(features, clusters), len(clusters)
        if not (within := _sum_of(np.concatenate(found.squares))):
            warn_of_result(
                f"{type(self).__name__} is 1 by convention, since the samples of each cluster are all equal",
                stacklevel=4,
            )
            return 1.0
        centroids = found.centroids
        center = (centroids * found.sizes[:, None]).sum(0) / count
        between = _sum_of(found.sizes * _squared_distances(centroids, center))
        return between * (count - len(centroids)) / (within * (len(centroids) - 1))


class DaviesBouldinScore(ClusteringScore):
    """The mean over clusters i of the largest (sᵢ + sⱼ) / |cᵢ - cⱼ|. Lower is better.

    c is a cluster's centroid, and s the mean distance from it. Takes the inputs of `SilhouetteScore`, and
    all its arguments but the last. It does not need scikit-learn. As there, a pair of clusters with one
    centroid is passed over, and here that warns.

    >>> metric = DaviesBouldinScore()
    >>> metric.update(([[0.0], [2.0], [10.0], [12.0]], [0, 0, 1, 1]))
    >>> metric.compute()
    0.2
    """

    def _score(self, features: torch.Tensor, clusters: np.ndarray) -> float:
        found = _Clusters.of(features, clusters)
        spreads = np.array([_sum_of(np.sqrt(squares)) for squares in found.squares]) / found.sizes
        worst, coincide = [], False
        for centroid, spread in zip(found.centroids, spreads, strict=True):
            distances, both = np.sqrt(_squared_distances(found.centroids, centroid)), spread + spreads
            is_same = distances <= _ROUNDING * both
            coincide |= np.count_nonzero(is_same) > 1
            worst.append((both / np.where(is_same, math.inf, distances)).max())
        if coincide:
            warn_of_result(
                f"{type(self).__name__} passes over clusters that have the same centroid, so it makes them "
                "look better than they are. SilhouetteScore does not.",
                stacklevel=4,
            )
        return _sum_of(np.array(worst)) / len(worst)


def _squared_distances(points: np.ndarray, point: np.ndarray) -> np.ndarray:
    rows, squares = max(_ELEMENTS_IN_CACHE // len(point), 1), np.empty(len(points))
    for start in range(0, len(points), rows):
        differences = points[start : start + rows] - point
        differences *= differences
        squares[start : start + rows] = sum_each_sample(torch.from_numpy(differences)).numpy()
    return squares


def _sum_of(values: np.ndarray) -> float:
    return float(sum_each_sample(torch.from_numpy(values)[None]))
