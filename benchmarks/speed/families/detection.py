"""Mean average precision, of a classifier and of a detector."""

import io
import os
from contextlib import redirect_stdout
from functools import partial

import data
import numpy as np
import torch
import torcheval.metrics as te
import torchmetrics.classification as tm
from libraries import NO_CHECKS, Use, like_ignite, namesakes, peer
from row import LARGE, SMALL, Row, by

import instep.metrics

_CLASSES = 80
_NOTE = "ignite's and torchmetrics' need torchvision. The peers' times include the reading of the tensors."


def rows(device):
    yield _of_classes(device, SMALL, 64, 10, updates=200)
    yield _of_classes(device, LARGE, 1000, 100, updates=10)
    for name, evaluate, result in (
        ("ObjectDetectionAvgPrecisionRecall", _pair_of, list),
        ("CommonObjectDetectionMetrics", summary_of, in_cocos_order),
    ):
        for size, batch, detections, updates in (SMALL, 4, 20, 50), (LARGE, 100, 100, 5):
            uses = [like_ignite(getattr(instep.metrics, name)(device=device), result=result)]
            uses += [_use_of(tool, evaluate) for tool in ("hotcoco", "faster-coco-eval")]
            draw = partial(scenes, batch, detections, objects=7, classes=_CLASSES)
            work = f"{batch} images of {detections} boxes"
            yield Row(name, work, size, draw, uses, updates, all_distinct=True, note=_NOTE)


def _use_of(tool, evaluate):
    batches = []

    def compute():
        y_pred, y = ([image for batch in side for image in batch] for side in zip(*batches, strict=True))
        return evaluate(TOOLS[tool](y_pred, y, _CLASSES))

    return Use(tool, lambda *batch: batches.append(batch), compute, batches.clear)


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


def in_cocos_order(summary):
    keys = "AP@50..95 AP@50 AP@75 AP-S AP-M AP-L AR-1 AR-10 AR-100 AR-S AR-M AR-L"
    return [summary[key] for key in keys.split()]


def summary_of(evaluator):
    with redirect_stdout(io.StringIO()):
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return list(evaluator.stats[:12])


def _pair_of(evaluator):
    """It is spared the other area ranges and numbers of detections."""
    settings = evaluator.params
    settings.areaRng, settings.areaRngLbl, settings.maxDets = [[0, 1e10]], ["all"], [100]
    evaluator.params = settings
    evaluator.evaluate()
    evaluator.accumulate()
    tables = (np.asarray(evaluator.eval[name]) for name in ("precision", "recall"))
    return [table[table > -1].mean() for table in tables]


def _columns_of(images, *keys):
    """The image, the box as (x, y, width, height), and those entries."""
    corners, *others = (torch.cat([image[key] for image in images]).cpu().numpy() for key in ("bbox", *keys))
    corners = corners.astype(float)
    numbers = np.arange(len(images)).repeat([len(image["bbox"]) for image in images])
    return numbers, np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]), *others


def _listed(count):
    return [{"id": number, "name": str(number), "width": 1000, "height": 1000} for number in range(count)]


def _data_set(kind, images, classes, key, name):
    """From dicts, which spares them the copies of loadRes."""
    coco, rows = kind(), zip(*(each.tolist() for each in _columns_of(images, "labels", key)), strict=True)
    annotations = [
        {"id": i, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], name: value}
        for i, (image, box, label, value) in enumerate(rows, 1)
    ]
    coco.dataset = {
        "images": _listed(len(images)),
        "categories": _listed(classes),
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _from_dicts(kind, evaluator, y_pred, y, classes):
    with redirect_stdout(io.StringIO()):
        targets = _data_set(kind, y, classes, "iscrowd", "iscrowd")
        return evaluator(targets, _data_set(kind, y_pred, classes, "scores", "score"), "bbox")


def _pycocotools(*work):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    return _from_dicts(COCO, COCOeval, *work)


def _faster_coco_eval(*work):
    from faster_coco_eval import COCO, COCOeval_faster

    return _from_dicts(COCO, COCOeval_faster, *work)


def _hotcoco(y_pred, y, classes):
    os.environ["RAYON_NUM_THREADS"] = "1"
    from hotcoco import COCO, COCOeval

    images, boxes, labels, is_crowd = _columns_of(y, "labels", "iscrowd")
    targets = COCO.from_arrays(_listed(len(y)), _listed(classes), images, labels, boxes, iscrowd=is_crowd)
    detections = targets.load_res(np.column_stack(_columns_of(y_pred, "scores", "labels")))
    return COCOeval(targets, detections, "bbox")


TOOLS = {"hotcoco": _hotcoco, "faster-coco-eval": _faster_coco_eval, "pycocotools": _pycocotools}
"""Each builds its evaluator from tensors, in the quickest way that it has."""
