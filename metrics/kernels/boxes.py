"""Matches detections to objects. A box is (x1, y1, x2, y2) in float64."""

from typing import Any

import numpy as np

from .loading import kernel

UNMATCHED, IGNORED, HIT = range(3)


def overlap(detection: Any, target: Any, is_crowd: Any) -> Any:
    """The intersection over the union, or over the detection for a crowd. It takes numbers or arrays.

    It rounds as pycocotools does, which gets widths and heights and adds them to the first corner.
    """
    x, y, width, height = detection[0], detection[1], detection[2] - detection[0], detection[3] - detection[1]
    u, v, breadth, depth = target[0], target[1], target[2] - target[0], target[3] - target[1]
    across = np.minimum(x + width, u + breadth) - np.maximum(x, u)
    down = np.minimum(y + height, v + depth) - np.maximum(y, v)
    shared, own = np.maximum(across, 0.0) * np.maximum(down, 0.0), width * height
    # Multiplying by a boolean chooses without rounding. Boxes that share nothing have 0, even if empty.
    union = own + breadth * depth * (1 - is_crowd) - shared * (1 - is_crowd)
    return shared / (union * (shared > 0) + (shared == 0))


@kernel
def match_in_turn(
    verdicts: np.ndarray,
    detections: np.ndarray,
    spans: np.ndarray,
    objects: np.ndarray,
    is_crowd: np.ndarray,
    is_wanted: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """Follows the rules in detection/matching.py, and takes the arguments of the plain path there."""
    is_taken = np.zeros((len(objects), is_wanted.shape[1], len(thresholds)), np.bool_)
    near, overlaps = np.empty(len(objects), np.int64), np.empty(len(objects))
    for detection in range(len(detections)):
        count, x1, y1 = 0, detections[detection, 0], detections[detection, 1]
        box = x1, y1, detections[detection, 2], detections[detection, 3]
        for i in range(max(spans[detection, 0], 0), min(spans[detection, 1], len(objects))):
            share = overlap(box, (objects[i, 0], objects[i, 1], objects[i, 2], objects[i, 3]), is_crowd[i])
            if share >= thresholds[0]:
                near[count], overlaps[count] = i, share
                count += 1
        for area in range(is_wanted.shape[1] if count else 0):
            for level in range(len(thresholds)):
                verdict, best, chosen = UNMATCHED, 0.0, 0
                for j in range(count):
                    if overlaps[j] >= thresholds[level] and not is_taken[near[j], area, level]:
                        kind = HIT if is_wanted[near[j], area] else IGNORED
                        if kind > verdict or (kind == verdict and overlaps[j] >= best):
                            verdict, best, chosen = kind, overlaps[j], near[j]
                if verdict != UNMATCHED:
                    verdicts[detection, area, level] = verdict
                    is_taken[chosen, area, level] = not is_crowd[chosen]
