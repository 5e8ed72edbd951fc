"""Segmentation for each image: planes and volumes."""

from functools import cache, partial

import torch
from libraries import Use, like_ignite, peer
from row import LARGE, SMALL, Row, by
from torchmetrics import segmentation as tm

from instep.metrics import segmentation

_PLANES, _VOLUMES = (4, 3, 32, 32), (2, 4, 96, 96, 96)


def rows(device):
    yield from _overlaps(device, SMALL, _PLANES, updates=100)
    yield from _overlaps(device, LARGE, _VOLUMES, updates=4)
    yield _label_maps(device, (1, 40, 96, 96, 96), updates=2)
    yield from _distances(device, SMALL, _PLANES, updates=10)
    yield from _distances(device, LARGE, (1, *_VOLUMES[1:]), updates=1)


def _labels(size, classes, *extent):
    """Smooth regions, and predictions whose borders are a little off."""
    mode = "bilinear" if len(extent) == 2 else "trilinear"
    truth = torch.randn(size, classes, *[8] * len(extent))
    coarse = truth + 0.3 * torch.randn_like(truth), truth
    return tuple(torch.nn.functional.interpolate(x, extent, mode=mode).max(1, True).indices for x in coarse)


def _one_hot(*shape):
    """In float32, as MONAI's AsDiscrete gives them."""
    return tuple(torch.zeros(shape).scatter_(1, labels, 1) for labels in _labels(*shape))


def _monai(name, **arguments):
    """MONAI takes seconds to import, so only a row that runs does that."""

    @cache
    def metric():
        import monai.metrics

        return getattr(monai.metrics, name)(**arguments)

    return Use(
        "monai", lambda *batch: metric()(*batch), lambda: metric().aggregate(), lambda: metric().reset()
    )


def _overlaps(device, size, shape, updates):
    dice = [
        like_ignite(segmentation.MeanDice(device=device)),
        _monai("DiceMetric"),
        peer(tm.DiceScore(shape[1], average="macro"), device),
    ]
    iou = [
        like_ignite(segmentation.MeanIoU(device=device)),
        _monai("MeanIoU"),
        peer(tm.MeanIoU(shape[1]), device, convert=lambda y_pred, y: (y_pred.bool(), y.bool())),
    ]
    for name, uses in ("MeanDice", dice), ("MeanIoU", iou):
        yield Row(name, by(*shape), size, partial(_one_hot, *shape), uses, updates)


def _label_maps(device, shape, updates):
    size, classes, *extent = shape
    uses = [
        like_ignite(segmentation.MeanDice(num_classes=classes, device=device)),
        _monai("DiceMetric", num_classes=classes),
    ]
    work = f"label maps of {by(size, *extent)}, {classes} classes"
    return Row("MeanDice", work, LARGE, partial(_labels, *shape), uses, updates)


def _distances(device, size, shape, updates):
    hausdorff = [
        like_ignite(segmentation.HausdorffDistance(device=device)),
        _monai("HausdorffDistanceMetric"),
    ]
    # It takes no volumes.
    if len(shape) == 4:
        theirs = tm.HausdorffDistance(shape[1])
        hausdorff.append(peer(theirs, device, convert=lambda y_pred, y: (y_pred.bool(), y.bool())))
    surface = [like_ignite(segmentation.SurfaceDistance(device=device)), _monai("SurfaceDistanceMetric")]
    for name, uses in ("HausdorffDistance", hausdorff), ("SurfaceDistance", surface):
        yield Row(name, by(*shape), size, partial(_one_hot, *shape), uses, updates)
