"""The references take one image and class at a time: fractions for overlaps, and all pairs for distances."""

import math
from fractions import Fraction
from functools import partial

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist

from catalogue import Row, seeded

CLASSES = 3


def label_maps(*size, seed=0, images=13):
    """Blobs, and predictions that follow them. Every image has every class."""
    noise = torch.randn(2, images, CLASSES, *size, generator=seeded(seed)).numpy()
    smooth = ndimage.gaussian_filter(noise, [0, 0, 0, *[1.2] * len(size)])
    y_pred, y = (torch.from_numpy(each.argmax(1))[:, None] for each in (smooth[0] + smooth[1] / 2, smooth[0]))
    for labels in (y_pred, y):
        labels.view(images, -1)[:, :CLASSES] = torch.arange(CLASSES)
    return y_pred, y


def one_hot(labels, dtype=torch.float32):
    return torch.cat([labels == label for label in range(CLASSES)], 1).to(dtype)


def planes(dtype=torch.float32):
    return tuple(one_hot(labels, dtype) for labels in label_maps(9, 11))


def volumes():
    return tuple(one_hot(labels, torch.uint8) for labels in label_maps(5, 6, 7))


def with_gaps():
    """The last class is missing from some predictions, from some truths, and from both."""
    y_pred, y = planes(torch.bool)
    y_pred[1:5, -1], y[3:7, -1] = False, False
    return y_pred, y


def dice(predicted, true, ignore_empty=True):
    if not true.any():
        return None if ignore_empty else Fraction(not predicted.any())
    return Fraction(2 * int((predicted & true).sum()), int(predicted.sum() + true.sum()))


def iou(predicted, true, ignore_empty=True):
    score = dice(predicted, true, ignore_empty)
    return None if score is None else score / (2 - score)


def distance(summary, predicted, true, spacing=1, metric="euclidean", if_empty=math.inf):
    """`summary` gets the distances from the prediction, and those from the truth."""
    if not (predicted.any() and true.any()):
        return if_empty if predicted.any() or true.any() else None
    surfaces = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (predicted, true)]
    pairs = cdist(*surfaces, metric)
    return summary(pairs.min(1), pairs.min(0))


def percentile(q):
    return lambda *directions: max(np.percentile(each, q) for each in directions)


def masks_in(array):
    return (one_hot(torch.from_numpy(array)).numpy() if array.shape[1] == 1 else array) == 1


def table(score, y_pred, y, first=0):
    """A list of scores for each image."""
    y_pred, y = masks_in(y_pred), masks_in(y)
    return [list(map(score, a[first:], b[first:])) for a, b in zip(y_pred, y, strict=True)]


def mean(scores):
    known = [score for score in scores if score is not None]
    return sum(known) / len(known) if known else None


def by_image(score, first=0):
    return lambda y_pred, y: float(mean(map(mean, table(score, y_pred, y, first))))


def by_class(score, first=0):
    return lambda y_pred, y: [float(mean(each)) for each in zip(*table(score, y_pred, y, first), strict=True)]


def row(name, options, data, reference, splits=False, **arguments):
    def make(metrics):
        return getattr(metrics.segmentation, name)(**arguments)

    is_distance = name.endswith("Distance")
    return Row(
        name, options, make, data, reference, like_ignite=False, splits=splits, reads_values=is_distance
    )


SPACING = 2.5, 0.7, 1.1
hausdorff = partial(distance, percentile(100))
forwards = partial(distance, lambda forward, _: forward.mean())
both_ways = partial(distance, lambda *directions: np.concatenate(directions).mean())

ROWS = [
    row("MeanDice", "", with_gaps, by_image(dice, 1), splits=True, include_background=False),
    row("MeanDice", "volumes", volumes, by_image(dice)),
    row(
        "MeanDice",
        "empty classes count",
        with_gaps,
        by_image(partial(dice, ignore_empty=False)),
        ignore_empty=False,
    ),
    row("MeanDice", "label maps", partial(label_maps, 9, 11), by_image(dice), num_classes=CLASSES),
    row("MeanIoU", "by class", planes, by_class(iou), splits=True, reduction="mean_batch"),
    row(
        "MeanIoU",
        "empty classes count",
        with_gaps,
        by_image(partial(iou, ignore_empty=False)),
        ignore_empty=False,
    ),
    row(
        "HausdorffDistance",
        "95th",
        planes,
        by_image(partial(distance, percentile(95)), 1),
        splits=True,
        percentile=95,
    ),
    row(
        "HausdorffDistance",
        "spaced volumes",
        volumes,
        by_image(partial(hausdorff, spacing=SPACING), 1),
        spacing=SPACING,
    ),
    row(
        "SurfaceDistance",
        "penalty",
        with_gaps,
        by_image(partial(forwards, if_empty=14), 1),
        splits=True,
        empty_distance=14,
    ),
    row(
        "SurfaceDistance",
        "taxicab by class",
        planes,
        by_class(partial(both_ways, metric="cityblock"), 1),
        symmetric=True,
        distance_metric="taxicab",
        reduction="mean_batch",
    ),
]
