"""Mean average precision, of a classifier and of a detector."""

from functools import partial

import data
import torch
import torcheval.metrics as te
import torchmetrics.classification as tm
from libraries import NO_CHECKS, like_ignite, namesakes, peer
from row import LARGE, SMALL, Row, by

import instep.metrics

_ALONE = "ignite's and torchmetrics' need torchvision. benchmarks/detection.py has it beside COCO's tools."


def rows(device):
    yield _of_classes(device, SMALL, 64, 10, updates=200)
    yield _of_classes(device, LARGE, 1000, 100, updates=10)
    for name in "ObjectDetectionAvgPrecisionRecall", "CommonObjectDetectionMetrics":
        for size, batch, detections, updates in (SMALL, 4, 20, 100), (LARGE, 100, 100, 10):
            uses = [like_ignite(getattr(instep.metrics, name)(device=device))]
            draw = partial(scenes, batch, detections, objects=7, classes=80)
            work = f"{batch} images of {detections} boxes"
            yield Row(name, work, size, draw, uses, updates, all_distinct=True, note=_ALONE)


def _of_classes(device, size, batch, classes, updates):
    def draw():
        logits, labels = data.scores(batch, classes)
        return logits.softmax(1), labels

    peers = tm.MulticlassAveragePrecision(classes, **NO_CHECKS), te.MulticlassAUPRC(num_classes=classes)
    uses = [*namesakes("MeanAveragePrecision", device), *(peer(metric, device) for metric in peers)]
    return Row("MeanAveragePrecision", by(batch, classes), size, draw, uses, updates, all_distinct=True)


def scenes(images, detections, objects, classes):
    """Half of the detections are near an object, and most of those have its class and a better score."""

    def anywhere(count):
        corners = 500 * torch.rand(count, 2)
        return torch.cat([corners, corners + 10 * 20 ** torch.rand(count, 1) * (1 + torch.rand(count, 2))], 1)

    y_pred, y = [], []
    for _ in range(images):
        boxes, labels = anywhere(objects), torch.randint(classes, (objects,))
        y.append({"bbox": boxes, "labels": labels, "iscrowd": torch.rand(objects) < 0.02})
        aims, is_near = torch.randint(objects, (detections,)), torch.rand(detections) < 0.5
        sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        near = boxes[aims] + sizes[aims] * (torch.rand(detections, 4) - 0.5) * torch.rand(detections, 1) * 0.8
        is_right = is_near & (torch.rand(detections) < 0.8)
        y_pred.append(
            {
                "bbox": torch.where(is_near[:, None], near, anywhere(detections)),
                "scores": torch.sigmoid(torch.randn(detections) + is_right),
                "labels": torch.where(is_right, labels[aims], torch.randint(classes, (detections,))),
            }
        )
    return y_pred, y
