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

    A *step* is the detections of a class that have one score. Its hits and false alarms count as evenly
    mixed, so their order cannot matter. Reading only its end would lower the results of coarse scores.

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

    def leeway(self, case: int) -> float:
        """About how far the mean precision could move with the order of equal scores."""
        steps = self._steps(np.array([case]), None).tied()
        (right, wrong), (earlier_right, earlier_wrong) = steps.at_end(), steps.at_start()
        heights = _ratios(right, right + earlier_wrong, 0) - _ratios(right, right + wrong, 0)
        widths = steps.recalls(right - earlier_right)
        return float((widths * heights).sum()) / max(np.count_nonzero(steps.objects), 1)

    def _precisions(self, cases: np.ndarray, levels: np.ndarray, most: int | None) -> np.ndarray:
        steps = self._steps(cases, most)
        right, wrong = steps.at_end()
        reached = levels.searchsorted(steps.recalls(right), "right")

        # For each case and class, and for each number of levels that are reached. These cells rise.
        best = np.zeros((*steps.objects.shape, len(levels) + 1))
        rows = np.arange(len(cases))[:, None]
        cells = np.ravel_multi_index((rows, steps.classes, reached), best.shape).ravel()
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        best.flat[cells[starts]] = np.maximum.reduceat(_ratios(right, right + wrong, 0).ravel(), starts)
        _raise_inside(steps.tied(), levels, best)
        # From the highest level down. Unlike sum, cumsum adds in one order everywhere.
        totals = np.maximum.accumulate(best[:, :, :0:-1], 2).cumsum(2)[:, :, -1]
        return np.where(steps.objects > 0, totals / len(levels), np.nan)

    def _steps(self, cases: np.ndarray, most: int | None) -> "_Steps":
        """Precision is at its best in those that have a hit."""
        objects, hits = self._objects_and_hits(cases, most)
        alarms = _Tally(_marks(self._alarms, cases) & self._are_among_best(most), self._weights)
        ends = self._score_edges.searchsorted(hits.rows, "right")
        ends = ends[np.diff(ends, prepend=0) != 0]
        starts, stops = self._score_edges[ends - 1], self._score_edges[ends]
        classes = self._class_edges.searchsorted(starts, "right") - 1
        return _Steps(starts, stops, classes, self._class_edges, objects, (hits, alarms))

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


class _Steps(NamedTuple):
    """Some steps, as ranges of rows. Their counts have a row for each case, and a column for each step."""

    starts: np.ndarray
    stops: np.ndarray
    classes: np.ndarray
    class_edges: np.ndarray
    objects: np.ndarray
    hits_and_alarms: tuple[_Tally, _Tally]

    def tied(self) -> "_Steps":
        keep = self.stops - self.starts > 1
        return self._replace(starts=self.starts[keep], stops=self.stops[keep], classes=self.classes[keep])

    def at_start(self) -> list[np.ndarray]:
        return self._in_class_before(self.starts)

    def at_end(self) -> list[np.ndarray]:
        return self._in_class_before(self.stops)

    def recalls(self, hits: np.ndarray) -> np.ndarray:
        return _ratios(hits, self.objects[:, self.classes], 0)

    def _in_class_before(self, rows: np.ndarray) -> list[np.ndarray]:
        """The hits and the false alarms."""
        edges = self.class_edges
        return [each.before(rows) - each.before(edges)[:, self.classes] for each in self.hits_and_alarms]


def _raise_inside(steps: _Steps, levels: np.ndarray, best: np.ndarray) -> None:
    """Where precision falls along a step, the levels that it passes have a better one than its end."""
    if not len(steps.starts):
        return
    (right, wrong), (later_right, later_wrong) = steps.at_start(), steps.at_end()
    # Ratios alone, so that the scale of the weights cannot matter.
    recall, before = steps.recalls(right), _ratios(right, right + wrong, 0)
    inside = _ratios(later_right - right, later_right + later_wrong - right - wrong, 0)
    first, stop = (levels.searchsorted(each, "right") for each in (recall, steps.recalls(later_right)))
    counts = ((stop - first) * ((inside > 0) & (inside < before))).ravel()
    case, step = at = np.unravel_index(np.arange(len(counts)).repeat(counts), first.shape)
    level = first[at] + np.arange(len(step)) - (counts.cumsum() - counts).repeat(counts)
    detections_per_object = recall[at] / before[at] + (levels[level] - recall[at]) / inside[at]
    cells = case, steps.classes[step], level + 1
    best[cells] = np.maximum(best[cells], levels[level] / detections_per_object)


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
