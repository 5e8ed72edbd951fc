"""Where scores stand in their rows. Of equal scores, the first is best."""

import numpy as np

from .elements import elements_at
from .loading import kernel


@kernel
def find_places(own: np.ndarray, places: np.ndarray, scores: np.ndarray, index: np.ndarray) -> None:
    """Writes the score at each row's index, or NaN if the row has any, and how many are better."""
    length = scores.shape[1]
    for row in range(len(scores)):
        column = min(max(index[row], 0), length - 1)
        (score,) = elements_at((scores,), row, column)
        # Narrow counts fit more to a vector.
        better, nans = np.int32(0), np.int32(0)
        for i in range(length):
            (other,) = elements_at((scores,), row, i)
            better = np.int32(
                better + ((other > score) | ((other == score) & (np.int32(i) < np.int32(column))))
            )
            nans = np.int32(nans + (other != other))
        own[row], places[row] = np.nan if nans else score, better


@kernel
def find_best(order: np.ndarray, scores: np.ndarray) -> None:
    """Writes the indices of each row's few best scores, by insertion. They mean nothing beside a NaN."""
    depth = min(order.shape[1], scores.shape[1])
    best = np.empty(depth)
    for row in range(len(scores)):
        worst = -np.inf
        for i in range(scores.shape[1]):
            (score,) = elements_at((scores,), row, i)
            if score > worst or i < depth:
                place = min(i, depth - 1)
                while place > 0 and score > best[place - 1]:
                    best[place], order[row, place] = best[place - 1], order[row, place - 1]
                    place -= 1
                best[place], order[row, place] = score, i
                worst = best[min(i, depth - 1)]
