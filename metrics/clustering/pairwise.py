"""The silhouette for Euclidean and cosine distances, from the differences of each pair of points.

scikit-learn uses a matrix product, whose last bits depend on the number of threads, and which loses half
the digits of a small distance. Here a pair of points in two clusters is measured once, for both.
"""

import numpy as np

from ...common.optional import require

_DISTANCES_IN_CACHE = 1 << 17


def mean_silhouette(points: np.ndarray, sizes: np.ndarray, by_cosine: bool) -> float:
    """The rows of ``points`` are the clusters of those sizes, one after the other."""
    cdist = require("scipy.spatial.distance", feature="SilhouetteScore", install="pip install scipy").cdist
    points, metric = (_directions(points), "sqeuclidean") if by_cosine else (points, "euclidean")
    starts, step = sizes.cumsum() - sizes, max(_DISTANCES_IN_CACHE // len(points), 1)
    within, nearest = np.empty(len(points)), np.full(len(points), np.inf)
    for index, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        stop = start + size
        from_later = np.zeros(len(points) - stop)
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            distances = cdist(points[rows], points[start:], metric)
            by_cluster = np.add.reduceat(distances, starts[index:] - start, 1)
            within[rows] = by_cluster[:, 0] / max(size - 1, 1)
            to_later = (by_cluster[:, 1:] / sizes[index + 1 :]).min(1, initial=np.inf)
            nearest[rows] = np.minimum(nearest[rows], to_later)
            from_later += distances[:, size:].sum(0)
        nearest[stop:] = np.minimum(nearest[stop:], from_later / size)
    # As in scikit-learn, a point has 0 if it is alone in its cluster, or if both distances are 0.
    larger = np.maximum(within, nearest)
    counts = (sizes > 1).repeat(sizes) & (larger != 0)
    return float(((nearest - within)[counts] / larger[counts]).sum() / len(points))


def _directions(points: np.ndarray) -> np.ndarray:
    """Unit vectors, whose squared distances are twice the cosine distances. The silhouette has no unit."""
    lengths = np.sqrt(np.square(points).sum(1, keepdims=True))
    zeros = np.flatnonzero(lengths == 0)
    # scikit-learn puts a zero at right angles to all the others, so each gets an axis of its own.
    axes = np.arange(len(points))[:, None] == zeros
    return np.hstack([points / np.where(lengths == 0, 1, lengths), axes])
