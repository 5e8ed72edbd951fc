"""Matches the detections of each image to its objects, by COCO's rules.

At each area range and threshold, the detections of a class take their turns by falling score. Each takes
the free object of its class that it overlaps most, by at least the threshold, and of equals the last. It
takes one that is not wanted, a crowd or one outside the area range, only if there is no other, and is then
ignored. A crowd stays free. A detection that takes none is a false alarm, if it is in the area range.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ..kernels.boxes import HIT, IGNORED, UNMATCHED, match_in_turn, overlap
from ..kernels.loading import kernels_serve, load_if_large
from .inputs import BoxBatch
from .outcomes import LAST_PLACE, OBJECT, Outcomes, packed

AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
"""In square pixels. Both ends are in the range."""

# Rounding can keep a box's overlap with itself below 1.
_HIGHEST_THRESHOLD = 1 - 1e-10
_PAIRS_AT_A_TIME = 1 << 15


def match(batch: BoxBatch, areas: Sequence[str], thresholds: np.ndarray, most: int) -> Outcomes:
    """Only the ``most`` best detections of each class in an image count. Equal scores keep their order."""
    groups, objects, detections = batch.groups, batch.objects, batch.detections
    objects = objects[groups[objects].argsort(kind="stable")]
    detections = detections[np.lexsort((-batch.scores[detections], groups[detections]))]
    turns = _places_in(groups[detections])
    detections, turns = detections[turns < most], turns[turns < most]

    low, high = np.array([AREAS[name] for name in areas]).T
    is_inside = (batch.areas[:, None] >= low) & (batch.areas[:, None] <= high)
    is_crowd = batch.is_crowd[objects]
    is_wanted = is_inside[objects] & ~is_crowd[:, None]
    spans = groups[objects].searchsorted(groups[detections, None] + [0, 1])
    verdicts = np.full((len(detections), len(areas), len(thresholds)), UNMATCHED, np.int8)
    load_if_large(int((spans[:, 1] - spans[:, 0]).sum()))
    (match_in_turn if kernels_serve() else _match_in_rounds)(
        verdicts,
        batch.corners[detections],
        spans,
        batch.corners[objects],
        is_crowd,
        is_wanted,
        np.minimum(thresholds, _HIGHEST_THRESHOLD),
    )

    hits, alarms = np.zeros((2, len(groups), len(areas), len(thresholds)), bool)
    hits[objects], hits[detections] = is_wanted[:, :, None], verdicts == HIT
    alarms[detections] = (verdicts == UNMATCHED) & is_inside[detections, :, None]
    places = np.full(len(groups), OBJECT, np.int8)
    places[detections] = np.minimum(turns, LAST_PLACE)
    scores = np.zeros(len(groups))
    scores[detections] = batch.scores[detections]
    return Outcomes(batch.labels, scores, places, packed(hits), packed(alarms))


def _match_in_rounds(
    verdicts: np.ndarray,
    detections: np.ndarray,
    spans: np.ndarray,
    objects: np.ndarray,
    is_crowd: np.ndarray,
    is_wanted: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """The plain path. In a round, the next detection of every class in every image takes its turn.

    Args:
        verdicts: To fill in, for each detection, area range and rising threshold. They come as `UNMATCHED`.
        spans: For each detection, where the objects of its class and image start and stop.
        is_wanted: For each object and area range.
    """
    is_taken = np.zeros((len(objects), *verdicts.shape[1:]), bool)
    for seekers, sought, overlaps in _near_pairs(detections, spans, objects, is_crowd, thresholds[0]):
        is_first = np.diff(seekers, prepend=-1) != 0
        rounds = _places_in(spans[seekers[is_first], 0])[is_first.cumsum() - 1]
        order = np.lexsort((overlaps, seekers, rounds))
        for pairs in np.split(order, np.flatnonzero(np.diff(rounds[order])) + 1):
            own, targets = seekers[pairs], sought[pairs]
            starts = np.flatnonzero(np.diff(own, prepend=-1))
            # The best pair has the best verdict, and of those it is the last.
            ranks = np.where(is_wanted[targets], HIT, IGNORED) * len(pairs) + np.arange(len(pairs))[:, None]
            is_open = (overlaps[pairs, None, None] >= thresholds) & ~is_taken[targets]
            best = np.maximum.reduceat(ranks[:, :, None] * is_open, starts)
            verdicts[own[starts]] = best // len(pairs)
            _, area, level = matched = best.nonzero()
            chosen = targets[best[matched] % len(pairs)]
            is_taken[chosen, area, level] = ~is_crowd[chosen]


def _near_pairs(
    detections: np.ndarray, spans: np.ndarray, objects: np.ndarray, is_crowd: np.ndarray, least: float
) -> Iterator[tuple[np.ndarray, ...]]:
    """Detections, objects and their overlaps, where those are at least that. A part at a time, in order."""
    counts, found = spans[:, 1] - spans[:, 0], []
    detections, objects = detections.T.copy(), objects.T.copy()
    cuts = np.flatnonzero(np.diff(counts.cumsum() // _PAIRS_AT_A_TIME)) + 1
    for start, stop in pairwise([0, *cuts, len(counts)]):
        seekers = np.arange(start, stop).repeat(counts[start:stop])
        sought = spans[seekers, 0] + _places_in(seekers)
        with np.errstate(all="ignore"):
            overlaps = overlap(detections.take(seekers, 1), objects.take(sought, 1), is_crowd[sought])
        if len(near := np.flatnonzero(overlaps >= least)):
            found.append((seekers[near], sought[near], overlaps[near]))
        if found and (stop == len(counts) or sum(len(part[0]) for part in found) >= _PAIRS_AT_A_TIME):
            yield tuple(map(np.concatenate, zip(*found, strict=True)))
            found = []


def _places_in(keys: np.ndarray) -> np.ndarray:
    """For sorted keys of at least 0, how many equal ones come before each."""
    places = np.arange(len(keys))
    return places - np.maximum.accumulate(places * (np.diff(keys, prepend=-1) != 0))
