import json
import math
from functools import partial

import numpy as np
import torch
from scipy import special
from sklearn import metrics as sk

from catalogue import Row, exact_mean, seeded
from catalogue.core import multiclass

AVERAGES = {
    False: None,
    None: None,
    True: "macro",
    "macro": "macro",
    "micro": "micro",
    "weighted": "weighted",
}


def zeros_and_ones(*shape):
    return tuple(torch.randint(2, (41, *shape), generator=seeded(seed)) for seed in (3, 4))


def binary():
    return zeros_and_ones()


def multilabel():
    return zeros_and_ones(3)


def ratings():
    return tuple(torch.randint(4, (41,), generator=seeded(seed)) for seed in (7, 2))


def one_hot_targets():
    scores, y = multiclass()
    return scores, torch.eye(4)[y]


def masks():
    """Four classes, of which the last never occurs, and some pixels labelled 255."""
    scores = torch.randn(13, 4, 3, 5, generator=seeded(8)) - torch.tensor([0, 0, 0, 99]).view(4, 1, 1)
    y = torch.randint(4, (13, 3, 5), generator=seeded(9))
    return scores, y.masked_fill(y == 3, 255)


def tokens():
    """Scores (N, tokens, classes). Of five classes, the last never occurs."""
    scores = torch.randn(13, 3, 5, generator=seeded(15)) - torch.tensor([0, 0, 0, 0, 99])
    return scores, torch.randint(4, (13, 3), generator=seeded(16))


def token_ids():
    scores, y = tokens()
    return scores.argmax(2), y


def probabilities():
    scores, y = multiclass()
    return scores.softmax(1), y


def binary_probabilities():
    return torch.rand(41, generator=seeded(17)), binary()[1]


def by_token(reference):
    """Makes each token a sample."""
    return lambda y_pred, y: reference(y_pred.reshape(y.size, *y_pred.shape[2:]), y.ravel())


def on_labels(score, dropping=255, **options):
    """Calls one of scikit-learn's scores with the predicted labels."""

    def reference(y_pred, y):
        if y_pred.ndim == y.ndim:
            return score(y, y_pred, **options)
        return score(y[y != dropping], y_pred.argmax(1)[y != dropping], **options)

    return reference


def on_masks(score, classes=(0, 1, 2, 3), **options):
    return on_labels(score, labels=list(classes), zero_division=0, **options)


def row(name, data, reference, splits=False, like_ignite=True, **options):
    """The metric of this name, built with these options."""

    def make(package):
        return getattr(package, name)(**options)

    words = [data.__name__, *(f"{option}={value}" for option, value in options.items())]
    return Row(name, "-".join(words), make, data, reference, like_ignite, splits)


def on_matrix(name, reference, splits=False, matrix_average=None, **options):
    def make(package):
        # ignite exports some of these only from their module.
        metric = getattr(package, name, None) or getattr(package.confusion_matrix, name)
        return metric(package.ConfusionMatrix(4, matrix_average), **options)

    words = [f"{option}={value}" for option, value in options.items()] + [matrix_average or "counts"]
    return Row(name, "-".join(words), make, masks, reference, "ignore_absent" not in options, splits)


def precision_rows(name, score):
    score = partial(score, zero_division=0)
    for kind in (binary, multiclass, multilabel):
        for average, theirs in AVERAGES.items():
            theirs = "binary" if (kind, average) == (binary, False) else theirs
            splits = (kind, average) == (multiclass, "macro")
            options = {"average": average, "is_multilabel": kind is multilabel}
            yield row(name, kind, on_labels(score, average=theirs), splits=splits, **options)
    reference = on_labels(score, average="samples")
    yield row(name, multilabel, reference, average="samples", is_multilabel=True, splits=name == "Recall")
    reference = on_labels(score, dropping=0, average="macro", labels=range(4))
    yield row(name, multiclass, reference, average=True, ignore_index=0, like_ignite=False)


def f2(**options):
    return on_labels(sk.fbeta_score, beta=2, zero_division=0, **options)


def report(beta=1, names=None, dropping=255):
    def of_labels(y, predicted):
        scores = np.array(sk.precision_recall_fscore_support(y, predicted, beta=beta, zero_division=0)[:3])
        rows = [*scores.T, scores.mean(1)]
        labels = [*(names or map(str, range(scores.shape[1]))), "macro avg"]
        keys = ("precision", "recall", f"f{beta}-score")
        return {label: dict(zip(keys, row, strict=True)) for label, row in zip(labels, rows, strict=True)}

    return on_labels(of_labels, dropping)


def top_2_without_class_0(scores, y):
    return sk.top_k_accuracy_score(y[y != 0], scores[y != 0], k=2, labels=range(4))


def label_matrices(y_pred, y):
    return sk.multilabel_confusion_matrix(y, y_pred)


def calibration(n_bins=15, norm="l1", link=lambda scores: scores):
    def reference(scores, y):
        p = link(scores)
        confidence, came_true = (p, y) if p.ndim == 1 else (p.max(1), p.argmax(1) == y)
        bins = np.floor(confidence * n_bins)
        # Each sample has the gap of its bin.
        gaps = [abs(exact_mean((confidence - came_true)[bins == each])) for each in bins]
        return {"l1": exact_mean(gaps), "l2": math.sqrt(exact_mean(np.square(gaps))), "max": max(gaps)}[norm]

    return reference


def own_row(name, data, reference, **options):
    """With an argument that ignite lacks."""
    return row(name, data, reference, like_ignite=False, **options)


def token_rows():
    for name, reference, options in [
        ("Accuracy", on_labels(sk.accuracy_score), {}),
        ("Precision", on_masks(sk.precision_score, range(5), average=None), {}),
        ("Fbeta", f2(average="macro"), {"beta": 2, "ignore_absent": True}),
        ("CohenKappa", on_labels(sk.cohen_kappa_score), {}),
        ("MatthewsCorrCoef", on_labels(sk.matthews_corrcoef), {}),
        ("ConfusionMatrix", on_labels(sk.confusion_matrix, labels=range(5)), {"num_classes": 5}),
    ]:
        yield own_row(name, tokens, by_token(reference), **options, class_dim=-1)
        with_classes = options | {"num_classes": 5}
        yield own_row(name, token_ids, by_token(reference), splits=name == "Fbeta", **with_classes)


def matrix(**options):
    return on_labels(sk.confusion_matrix, labels=range(4), **options)


ROWS = [
    *precision_rows("Precision", sk.precision_score),
    *precision_rows("Recall", sk.recall_score),
    row("Fbeta", multiclass, f2(average="macro"), beta=2, splits=True),
    row("Fbeta", multiclass, on_labels(sk.fbeta_score, beta=0.3, average=None), beta=0.3, average=False),
    row("Fbeta", binary, f2(), beta=2),
    row("Fbeta", binary, f2(), beta=2, average=False),
    *(
        row("Fbeta", kind, f2(average=average), beta=2, average=average, like_ignite=False)
        for kind in (binary, multiclass)
        for average in (None, "macro", "micro", "weighted")
    ),
    row("Fbeta", multilabel, f2(average="macro"), beta=2, is_multilabel=True, like_ignite=False),
    row("Fbeta", multiclass, f2(average="macro", dropping=0), beta=2, ignore_index=0, like_ignite=False),
    Row(
        "Fbeta",
        "precision-and-recall",
        lambda m: m.Fbeta(2, precision=m.Precision(is_multilabel=True), recall=m.Recall(is_multilabel=True)),
        multilabel,
        f2(average="macro"),
        splits=False,
    ),
    Row(
        "Fbeta",
        "both-binary-classes",
        lambda m: m.Fbeta(2, precision=m.Precision(average=None), recall=m.Recall(average=None)),
        binary,
        f2(average="macro"),
        splits=False,
    ),
    Row("Fbeta", "recall", lambda m: m.Fbeta(2, recall=m.Recall()), binary, f2(), splits=False),
    row("ClassificationReport", multiclass, report(), output_dict=True, splits=True),
    row("ClassificationReport", multiclass, report(2, "abcd"), output_dict=True, beta=2, labels=[*"abcd"]),
    row("ClassificationReport", multilabel, report(), output_dict=True, is_multilabel=True),
    row("ClassificationReport", binary, report(), output_dict=True, like_ignite=False),
    row(
        "ClassificationReport",
        multiclass,
        report(dropping=0),
        output_dict=True,
        ignore_index=0,
        like_ignite=False,
    ),
    Row(
        "ClassificationReport",
        "json",
        lambda m: m.MetricsLambda(json.loads, m.ClassificationReport()),
        multiclass,
        report(),
        splits=False,
    ),
    row(
        "TopKCategoricalAccuracy",
        multiclass,
        lambda p, y: sk.top_k_accuracy_score(y, p, k=2),
        k=2,
        splits=True,
    ),
    row("TopKCategoricalAccuracy", multiclass, top_2_without_class_0, k=2, ignore_index=0, like_ignite=False),
    *(
        row(
            "CohenKappa",
            ratings,
            on_labels(sk.cohen_kappa_score, weights=weights),
            weights=weights,
            num_classes=num_classes,
            splits=weights == "quadratic",
        )
        for weights in (None, "linear", "quadratic")
        for num_classes in (None, 6)
    ),
    row("MatthewsCorrCoef", multiclass, on_labels(sk.matthews_corrcoef), splits=True),
    row("MatthewsCorrCoef", ratings, on_labels(sk.matthews_corrcoef)),
    row("MatthewsCorrCoef", binary, on_labels(sk.matthews_corrcoef)),
    row("MatthewsCorrCoef", one_hot_targets, lambda p, y: sk.matthews_corrcoef(y.argmax(1), p.argmax(1))),
    row("ConfusionMatrix", masks, matrix(), num_classes=4, splits=True),
    row("ConfusionMatrix", multiclass, matrix(), num_classes=4),
    row("ConfusionMatrix", masks, lambda p, y: matrix()(p, y) / len(y), num_classes=4, average="samples"),
    row("ConfusionMatrix", masks, matrix(normalize="true"), num_classes=4, average="recall"),
    row("ConfusionMatrix", masks, matrix(normalize="pred"), num_classes=4, average="precision"),
    row("MultiLabelConfusionMatrix", multilabel, label_matrices, num_classes=3, splits=True),
    row(
        "MultiLabelConfusionMatrix",
        multilabel,
        lambda p, y: label_matrices(p, y) / len(y),
        num_classes=3,
        normalized=True,
    ),
    row(
        "MultiLabelConfusionMatrix",
        multilabel,
        lambda p, y: label_matrices(p, y) * [[0], [1]],
        num_classes=3,
        ignore_index=0,
        like_ignite=False,
    ),
    on_matrix("IoU", on_masks(sk.jaccard_score, average=None), splits=True),
    on_matrix("IoU", on_masks(sk.jaccard_score, average=None), matrix_average="samples"),
    on_matrix("IoU", on_masks(sk.jaccard_score, [0, 2, 3], average=None), ignore_index=1),
    on_matrix(
        "JaccardIndex", on_masks(sk.jaccard_score, [1, 2, 3], average=None), ignore_index=0, splits=True
    ),
    on_matrix("mIoU", on_masks(sk.jaccard_score, average="macro"), splits=True),
    on_matrix("mIoU", on_masks(sk.jaccard_score, [0, 1, 2], average="macro"), ignore_index=3),
    on_matrix("DiceCoefficient", on_masks(sk.f1_score, average=None), splits=True),
    on_matrix("DiceCoefficient", on_masks(sk.f1_score, [1, 2, 3], average=None), ignore_index=0),
    on_matrix("cmAccuracy", on_labels(sk.accuracy_score), splits=True),
    on_matrix("cmPrecision", on_masks(sk.precision_score, average="macro"), splits=True),
    on_matrix("cmPrecision", on_masks(sk.precision_score, average=None), average=False),
    on_matrix("cmRecall", on_masks(sk.recall_score, average="macro"), splits=True),
    on_matrix("cmRecall", on_masks(sk.recall_score, average=None), average=False),
    on_matrix("mIoU", on_labels(sk.jaccard_score, average="macro"), ignore_absent=True),
    *token_rows(),
    own_row("CalibrationError", binary_probabilities, calibration(), splits=True),
    own_row("CalibrationError", probabilities, calibration(4, "max"), n_bins=4, norm="max"),
    own_row(
        "CalibrationError",
        binary_probabilities,
        calibration(norm="l2", link=special.expit),
        norm="l2",
        from_logits=True,
    ),
    own_row(
        "CalibrationError",
        tokens,
        by_token(calibration(link=partial(special.softmax, axis=1))),
        from_logits=True,
        class_dim=-1,
        splits=True,
    ),
]
