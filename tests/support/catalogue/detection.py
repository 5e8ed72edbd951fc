import contextlib
import io
from functools import partial

import numpy as np
import torch
from sklearn import metrics as sk

from catalogue import seeded
from catalogue.classification import row
from catalogue.core import multiclass
from catalogue.curves import multilabel, tied_scores

KEYS = ["AP@50..95", "AP@50", "AP@75", "AP-S", "AP-M", "AP-L", "AR-1", "AR-10", "AR-100"]
KEYS += ["AR-S", "AR-M", "AR-L"]
AREAS = ["all", "small", "medium", "large"]
QUARTERS = [0.25, 0.5, 0.75, 1.0]


def scenes(seed, images=12, classes=3, objects=6, detections=14, grid=8, score_levels=None, areas=False):
    """On a coarse grid, overlaps often tie or meet a threshold, and areas meet the ends of their ranges."""
    random = np.random.RandomState(seed)

    def snapped(boxes):
        boxes = np.round(boxes / grid) * grid if grid else boxes
        return np.concatenate([boxes[:, :2], np.maximum(boxes[:, :2], boxes[:, 2:])], 1)

    def anywhere(count):
        corner = random.rand(count, 2) * 48
        sizes = random.choice([24, 32, 40, 80, 96, 120], (count, 1)) + 8 * random.randint(-1, 2, (count, 2))
        return np.concatenate([corner, corner + sizes], 1)

    y_pred, y = [], []
    for _ in range(images):
        boxes = snapped(anywhere(count := random.randint(objects + 1)))
        labels, is_crowd = random.randint(classes, size=count), random.rand(count) < 0.15
        y.append({"bbox": boxes, "labels": labels, "iscrowd": is_crowd})
        if areas:
            y[-1]["area"] = (boxes[:, 2:] - boxes[:, :2]).prod(1) * random.choice([0.25, 0.5, 1], count)
        aims = random.randint(count + 2, size=(found := random.randint(detections + 1)))
        boxes = np.concatenate([boxes, anywhere(2)])[aims] + 4 * random.randn(found, 4)
        labels = np.append(labels, random.randint(classes, size=2))[aims]
        scores = (
            random.randint(score_levels, size=found) / score_levels if score_levels else random.rand(found)
        )
        y_pred.append({"bbox": snapped(boxes), "scores": scores, "labels": labels})
    return tuple(
        [{k: torch.from_numpy(v) for k, v in image.items()} for image in side] for side in (y_pred, y)
    )


def annotations(images):
    found = []
    for number, image in enumerate(images):
        for index, (x1, y1, x2, y2) in enumerate(image["bbox"].tolist()):
            entry = {"image_id": number, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            entry |= {"id": len(found) + 1, "category_id": int(image["labels"][index]), "iscrowd": 0}
            names = {"scores": "score", "iscrowd": "iscrowd", "area": "area"}
            found.append(
                entry | {name: image[key][index].item() for key, name in names.items() if key in image}
            )
    return found


def evaluated(y_pred, y, **parameters):
    """pycocotools' evaluator, once it has accumulated."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def data_set(images):
        coco, classes = COCO(), {int(label) for image in (*y_pred, *y) for label in image["labels"]} | {0}
        coco.dataset = {"images": [{"id": i} for i in range(len(y))], "annotations": annotations(images)}
        coco.dataset["categories"] = [{"id": label} for label in classes]
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(data_set(y), data_set(y_pred), "bbox")
        vars(evaluator.params).update(parameters)
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def coco_summary(y_pred, y):
    evaluator = evaluated(y_pred, y)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator.summarize()
    return dict(zip(KEYS, evaluator.stats.tolist(), strict=True))


def coco_pair(
    y_pred,
    y,
    iou_thresholds=None,
    rec_thresholds=None,
    max_detections_per_image_per_class=100,
    area_range="all",
):
    given = {"iouThrs": iou_thresholds, "recThrs": rec_thresholds}
    parameters = {name: np.sort(values) for name, values in given.items() if values is not None}
    tables = evaluated(y_pred, y, maxDets=[max_detections_per_image_per_class], **parameters).eval
    results = (tables[name][..., AREAS.index(area_range), 0] for name in ("precision", "recall"))
    return tuple(float(each[each > -1].mean()) if (each > -1).any() else -1.0 for each in results)


def images():
    """The first nine and the last have objects of each size, since a part without any has NaN and not -1."""
    y_pred, y = scenes(0, images=20, objects=4, detections=8)
    sizes = torch.tensor([[0.0, 0, 16, 16], [8, 8, 48, 48], [16, 16, 136, 136]])
    each_size = {"bbox": sizes, "labels": torch.arange(3), "iscrowd": torch.zeros(3, dtype=torch.bool)}
    for image in (*y[:9], y[-1]):
        image |= {key: torch.cat([image[key], rows]) for key, rows in each_size.items()}
    for image in (y_pred[10], y[11], y_pred[12], y[12]):
        image |= {key: rows[:0] for key, rows in image.items()}
    return y_pred, y


def pixels():
    return torch.rand(23, 3, 2, 2, generator=seeded(1)), torch.randint(3, (23, 2, 2), generator=seeded(2))


def in_columns(scores, y):
    if scores.ndim == y.ndim:
        return scores, y
    classes = scores.shape[1]
    return np.moveaxis(scores, 1, -1).reshape(-1, classes), np.eye(classes)[y.flatten()]


def by_scikit_learn(scores, y, average="macro"):
    return sk.average_precision_score(*in_columns(scores, y)[::-1], average=average)


def at_quarters(scores, y):
    def area(scores, y):
        precisions, recalls, _ = sk.precision_recall_curve(y, scores)
        return np.mean([precisions[recalls >= level][-1] for level in QUARTERS])

    return np.average(list(map(area, scores.T, y.T)), weights=y.sum(0))


def of_classes(data, reference=None, splits=False, **options):
    reference = reference or partial(by_scikit_learn, average=options.get("class_mean", "macro"))
    return row("MeanAveragePrecision", data, reference, splits, **options)


def of_boxes(splits=False, **options):
    return row(
        "ObjectDetectionAvgPrecisionRecall", images, partial(coco_pair, **options), splits, False, **options
    )


ROWS = [
    of_classes(tied_scores),
    of_classes(multiclass, splits=True),
    of_classes(pixels, class_mean=None),
    of_classes(multilabel, is_multilabel=True, class_mean="micro"),
    of_classes(multilabel, is_multilabel=True, class_mean="weighted"),
    of_classes(multilabel, at_quarters, is_multilabel=True, class_mean="weighted", rec_thresholds=QUARTERS),
    of_boxes(splits=True, iou_thresholds=[0.5, 0.75]),
    of_boxes(area_range="medium", rec_thresholds=QUARTERS, max_detections_per_image_per_class=2),
    # ignite's needs torchvision.
    row("CommonObjectDetectionMetrics", images, coco_summary, splits=True, like_ignite=False),
]
