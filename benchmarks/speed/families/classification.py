"""Labels and masks."""

from functools import partial

import data
import ignite.metrics.confusion_matrix
import torcheval.metrics as te
import torchmetrics.classification as tm
from libraries import NO_CHECKS, both, like_ignite, namesakes, peer
from row import LARGE, SMALL, Row, by

import instep.metrics


def rows(device):
    yield from _of_scores(device, SMALL, 64, 10, updates=500)
    yield from _of_scores(device, LARGE, 256, 1000, updates=40)
    yield from _of_labels(device, SMALL, 64, updates=500)
    yield from _of_labels(device, LARGE, 65536, updates=10)
    yield from _of_masks(device, SMALL, (4, 5, 32, 32), updates=100)
    yield from _of_masks(device, LARGE, (4, 21, 128, 128), updates=8)
    yield _multilabel_matrix(device, SMALL, 64, 10, updates=500)
    yield _multilabel_matrix(device, LARGE, 256, 1000, updates=10)
    yield _multilabel_precision(device, 256, 80)
    yield _binary_recall(device, 8, 512, 512)
    yield _matrix_of_masks(device, 8, 21, 512, 512)
    yield from _calibration(device, SMALL, 64, 10, binary=64, updates=500)
    yield from _calibration(device, LARGE, 256, 1000, binary=65536, updates=20)
    yield _f1_of_ids(device, SMALL, 64, updates=500)
    yield _f1_of_ids(device, LARGE, 65536, updates=10)


def peers_of_scores(classes):
    """torchmetrics' and torcheval's."""
    macro = {"num_classes": classes, "average": "macro"}
    return {
        "accuracy": (tm.MulticlassAccuracy(classes, average="micro", **NO_CHECKS), te.MulticlassAccuracy()),
        "precision": (tm.MulticlassPrecision(**macro, **NO_CHECKS), te.MulticlassPrecision(**macro)),
        "recall": (tm.MulticlassRecall(**macro, **NO_CHECKS), te.MulticlassRecall(**macro)),
        "f1": (tm.MulticlassF1Score(**macro, **NO_CHECKS), te.MulticlassF1Score(**macro)),
        "matrix": (tm.MulticlassConfusionMatrix(classes, **NO_CHECKS), te.MulticlassConfusionMatrix(classes)),
    }


def _of_scores(device, size, batch, classes, updates):
    def row(name, uses, peers=(), work="", floor=0):
        uses = [*uses, *(peer(metric, device) for metric in peers)]
        draw = partial(data.scores, batch, classes)
        # With fewer samples some class would never occur, and the peers leave those out of a mean.
        return Row(name, work + by(batch, classes), size, draw, uses, updates, floor, all_distinct=True)

    peers = peers_of_scores(classes)
    yield row("Accuracy", namesakes("Accuracy", device), peers["accuracy"])
    yield row(
        "TopKCategoricalAccuracy",
        namesakes("TopKCategoricalAccuracy", device, k=5),
        [tm.MulticlassAccuracy(classes, top_k=5, average="micro", **NO_CHECKS), te.MulticlassAccuracy(k=5)],
        "top 5, ",
        floor=2.5 if size == LARGE else 0,
    )
    yield row("Precision", namesakes("Precision", device, average=True), peers["precision"], "macro, ")
    yield row("Recall", namesakes("Recall", device, average=True), peers["recall"], "macro, ")
    yield row("Fbeta", namesakes("Fbeta", device, beta=1), peers["f1"], "macro F1, ")
    yield row("ClassificationReport", namesakes("ClassificationReport", device, output_dict=True))
    yield row("ConfusionMatrix", namesakes("ConfusionMatrix", device, num_classes=classes), peers["matrix"])
    for name, like in ("cmAccuracy", "accuracy"), ("cmPrecision", "precision"), ("cmRecall", "recall"):
        yield row(name, _from_matrix(name, classes, device), peers[like])


def _from_matrix(name, classes, device):
    def build(package):
        function = getattr(package, name, None) or getattr(ignite.metrics.confusion_matrix, name)
        return function(package.ConfusionMatrix(classes, device=device))

    return both(build)


def _of_labels(device, size, batch, updates):
    for name, theirs in (
        ("CohenKappa", tm.MulticlassCohenKappa),
        ("MatthewsCorrCoef", tm.MulticlassMatthewsCorrCoef),
    ):
        uses = [*namesakes(name, device), peer(theirs(10, **NO_CHECKS), device)]
        yield Row(name, f"{batch:,} labels", size, partial(data.labels, 10, batch), uses, updates)


def _of_masks(device, size, shape, updates):
    """torcheval takes no masks."""
    classes = shape[1]
    for name, theirs, average in [
        ("IoU", tm.MulticlassJaccardIndex, None),
        ("JaccardIndex", tm.MulticlassJaccardIndex, None),
        ("mIoU", tm.MulticlassJaccardIndex, "macro"),
        ("DiceCoefficient", tm.MulticlassF1Score, None),
    ]:
        uses = [
            *_from_matrix(name, classes, device),
            peer(theirs(classes, average=average, **NO_CHECKS), device),
        ]
        yield Row(name, by(*shape), size, partial(data.scores, *shape), uses, updates)


def _matrix_of_masks(device, *shape):
    uses = [
        *namesakes("ConfusionMatrix", device, num_classes=shape[1]),
        peer(tm.MulticlassConfusionMatrix(shape[1], **NO_CHECKS), device),
    ]
    return Row("ConfusionMatrix", by(*shape), LARGE, partial(data.scores, *shape), uses, updates=2)


def _multilabel_matrix(device, size, batch, labels, updates):
    uses = [
        *namesakes("MultiLabelConfusionMatrix", device, num_classes=labels),
        peer(tm.MultilabelConfusionMatrix(labels, **NO_CHECKS), device),
    ]
    draw = partial(data.labels, 2, batch, labels)
    return Row("MultiLabelConfusionMatrix", by(batch, labels), size, draw, uses, updates)


def _multilabel_precision(device, batch, labels):
    uses = [
        *namesakes("Precision", device, average=True, is_multilabel=True),
        peer(tm.MultilabelPrecision(labels, **NO_CHECKS), device),
    ]
    draw = partial(data.labels, 2, batch, labels)
    return Row("Precision", f"multilabel, {by(batch, labels)}", SMALL, draw, uses, updates=200, floor=2)


def _binary_recall(device, *shape):
    uses = [
        *namesakes("Recall", device),
        peer(tm.BinaryRecall(**NO_CHECKS), device),
        peer(te.BinaryRecall(), device, arguments=lambda batch: [masks.flatten() for masks in batch]),
    ]
    draw = partial(data.labels, 2, *shape)
    return Row("Recall", f"binary masks, {by(*shape)}", LARGE, draw, uses, updates=8, floor=5)


def _calibration(device, size, batch, classes, binary, updates):
    def row(work, draw, theirs, **arguments):
        uses = [
            like_ignite(instep.metrics.CalibrationError(device=device, **arguments)),
            peer(theirs, device),
        ]
        return Row("CalibrationError", work, size, draw, uses, updates)

    theirs = tm.MulticlassCalibrationError(classes, **NO_CHECKS)
    yield row(f"logits, {by(batch, classes)}", partial(data.scores, batch, classes), theirs, from_logits=True)
    theirs = tm.BinaryCalibrationError(**NO_CHECKS)
    yield row(f"{binary:,} probabilities", partial(data.probabilities, binary), theirs)


def _f1_of_ids(device, size, batch, updates):
    ours = instep.metrics.Fbeta(1, device=device, num_classes=10, ignore_absent=True)
    uses = [like_ignite(ours), *(peer(metric, device) for metric in peers_of_scores(10)["f1"])]
    return Row(
        "Fbeta", f"macro F1, {batch:,} class ids", size, partial(data.labels, 10, batch), uses, updates
    )
