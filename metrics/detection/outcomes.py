"""What is kept of the boxes once they are matched, and the precisions and recalls that follow from it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..statistics.weights import in_whole_numbers, weights_of

OBJECT, LAST_PLACE = -1, 127
_CELLS_AT_A_TIME = 1 << 21


class Outcomes(NamedTuple):
    """A row for each box, and a blank one for each image. This is a stored format.

    A *case* is one area range with one threshold of overlap. The cases are numbered range by range.

    Attributes:
        places: How many detections of its class in its image are better, up to `LAST_PLACE`, or `OBJECT`.
        hits: A bit for each case: a detection has found an object, or an object is there to be found.
        alarms: A bit for each case: a detection is a false alarm.
    """

    labels: np.ndarray
    scores: np.ndarray
    places: np.ndarray
    hits: np.ndarray
    alarms: np.ndarray


def packed(marks: np.ndarray) -> np.ndarray:
    """The booleans of each row, 8 to a byte."""
    return np.packbits(marks.reshape(len(marks), -1), axis=1, bitorder="little")


class Ranking:
    """The outcomes of all images, class by class and by falling score.

    Precision and recall are read only where the score changes, so the order of equal scores cannot matter.
    Results have a row for each case, and a column for each class, which is NaN if it has no objects there.
    """

    def __init__(self, samples: tuple[torch.Tensor, ...]) -> None:
        labels, scores, places, hits, alarms = (column.numpy() for column in samples)
        order = np.argsort(-scores)
        # NumPy sorts narrow integers by their digits.
        order = order[labels[order].astype(np.min_scalar_type(labels.max())).argsort(kind="stable")]
        labels, scores, self._places = labels[order], scores[order], places[order]
        self._hits, self._alarms = (bits.take(order, 0).T.copy() for bits in (hits, alarms))
        self._weights = _whole_weights(samples, order)
        is_new_class = labels[1:] != labels[:-1]
        self._class_edges = _edges(is_new_class)
        self._score_edges = _edges(is_new_class | (scores[1:] != scores[:-1]))

    def recalls(self, cases: Sequence[int], most: int | None = None) -> np.ndarray:
        """With only the ``most`` best detections of each class in an image, up to `LAST_PLACE`."""
        parts = []
        for some in self._in_parts(cases, len(self._places)):
            objects, hits = self._objects_and_hits(some, most)
            parts.append(_ratios(np.diff(hits.before(self._class_edges)), objects, np.nan))
        return np.concatenate(parts)

    def precisions(self, cases: Sequence[int], levels: np.ndarray, most: int | None = None) -> np.ndarray:
        """The mean, over the rising levels of recall, of the best precision that reaches each."""
        width = max(len(self._places), len(self._class_edges) * len(levels))
        return np.concatenate([self._precisions(some, levels, most) for some in self._in_parts(cases, width)])

    def _precisions(self, cases: np.ndarray, levels: np.ndarray, most: int | None) -> np.ndarray:
        objects, hits = self._objects_and_hits(cases, most)
        alarms = _Tally(_marks(self._alarms, cases) & self._are_among_best(most), self._weights)
        # Precision is at its best after a hit, and all that have the same score.
        classes = self._class_edges.searchsorted(hits.rows, "right") - 1
        ends = self._score_edges[self._score_edges.searchsorted(hits.rows, "right")]
        right, wrong = (
            each.before(ends) - each.before(self._class_edges)[:, classes] for each in (hits, alarms)
        )
        reached = levels.searchsorted(_ratios(right, objects[:, classes], 0), "right")

        # For each case and class, and for each number of levels that are reached. These cells rise.
        best = np.zeros((*objects.shape, len(levels) + 1))
        cells = np.ravel_multi_index((np.arange(len(cases))[:, None], classes, reached), best.shape).ravel()
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        best.flat[cells[starts]] = np.maximum.reduceat(_ratios(right, right + wrong, 0).ravel(), starts)
        # From the highest level down. Unlike sum, cumsum adds in one order everywhere.
        totals = np.maximum.accumulate(best[:, :, :0:-1], 2).cumsum(2)[:, :, -1]
        return np.where(objects > 0, totals / len(levels), np.nan)

    def _objects_and_hits(self, cases: np.ndarray, most: int | None) -> tuple[np.ndarray, "_Tally"]:
        marks, is_object = _marks(self._hits, cases), self._places == OBJECT
        objects = np.diff(_Tally(marks & is_object, self._weights).before(self._class_edges))
        return objects, _Tally(marks & (~is_object & self._are_among_best(most)), self._weights)

    def _are_among_best(self, most: int | None) -> np.ndarray:
        return self._places <= (LAST_PLACE if most is None else most - 1)

    @staticmethod
    def _in_parts(cases: Sequence[int], width: int) -> Iterator[np.ndarray]:
        size = max(_CELLS_AT_A_TIME // width, 1)
        return (np.array(cases[start : start + size]) for start in range(0, len(cases), size))


class _Tally:
    """Running counts of the marked rows, for each of some cases.

    Attributes:
        rows: Those that are marked in any.
    """

    def __init__(self, marks: np.ndarray, weights: np.ndarray | None) -> None:
        self.rows = np.flatnonzero(marks.any(0))
        marks, dtype = marks.take(self.rows, 1), np.int64 if weights is None else weights.dtype
        self._counts = np.zeros((len(marks), len(self.rows) + 1), dtype)
        self._counts[:, 1:] = marks if weights is None else marks * weights[self.rows]
        self._counts.cumsum(1, out=self._counts)

    def before(self, rows: np.ndarray) -> np.ndarray:
        return self._counts.take(self.rows.searchsorted(rows), 1)


def _marks(bits: np.ndarray, cases: np.ndarray) -> np.ndarray:
    return bits[cases // 8] & (1 << cases % 8).astype(np.uint8)[:, None] != 0


def _edges(changes: np.ndarray) -> np.ndarray:
    """Where each run of rows starts, and where the last one stops."""
    return np.flatnonzero(np.concatenate([[True], changes, [True]]))


def _whole_weights(samples: tuple[torch.Tensor, ...], order: np.ndarray) -> np.ndarray | None:
    """In proportion. They are Python's integers if float64 could round their sums."""
    if (weights := weights_of(samples)) is None:
        return None
    distinct, which = np.unique(weights, return_inverse=True)
    integers, _ = in_whole_numbers(distinct)
    return integers.astype(np.int64 if integers[-1] * len(weights) < 2**53 else object)[which[order]]


def _ratios(counts: np.ndarray, totals: np.ndarray, of_none: float) -> np.ndarray:
    return np.where(totals > 0, counts / np.maximum(totals, 1), of_none).astype(np.float64, copy=False)
