"""Where scores stand in their rows. Of equal scores, the first is best."""

from typing import Any

import numpy as np

from .elements import elements_at
from .loading import kernel


@kernel
def find_places(own: np.ndarray, places: np.ndarray, scores: np.ndarray, index: np.ndarray) -> None:
    """Writes the score at each row's index, or NaN if the row has any, and how many are better."""
    rows, length = scores.shape
    # In a loop of their own, these scattered reads wait for memory together.
    for row in range(rows):
        places[row] = min(max(index[row], 0), length - 1)
        own[row] = elements_at((scores,), row, places[row])[0]
    # Two distant rows at a time come from memory sooner than one after the other.
    half = (rows + 1) // 2
    for row in range(half):
        twin = min(row + half, rows - 1)
        score, twins_score = np.float64(own[row]), np.float64(own[twin])
        # Narrow counts fit more to a vector.
        above = below = twin_above = twin_below = np.int32(0)
        for i in range(length):
            (other,), (twins_other,) = elements_at((scores,), row, i), elements_at((scores,), twin, i)
            above, below = np.int32(above + (other > score)), np.int32(below + (other < score))
            twin_above = np.int32(twin_above + (twins_other > twins_score))
            twin_below = np.int32(twin_below + (twins_other < twins_score))
        _settle(own, places, scores, row, above, below)
        if row + half < rows:
            _settle(own, places, scores, twin, twin_above, twin_below)


def _settle(
    own: np.ndarray, places: np.ndarray, scores: np.ndarray, row: int, above: Any, below: Any
) -> None:
    """Replaces the row's index by its place. Scores that are neither above nor below are ties or NaN."""
    column, score, length = places[row], np.float64(own[row]), scores.shape[1]
    ties = nans = np.int32(0)
    if above + below < length - 1:
        for i in range(length):
            (other,) = elements_at((scores,), row, i)
            ties = np.int32(ties + ((other == score) & (np.int32(i) < np.int32(column))))
            nans = np.int32(nans + (other != other))
    own[row], places[row] = np.nan if nans else score, above + ties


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
