import numpy as np
import torch
from sklearn import metrics as sk

from catalogue import seeded
from catalogue.classification import row
from catalogue.core import multiclass

EDGES = [0.25, 0.5, 0.8]


def tied_scores(*shape):
    scores = torch.randint(17, (41, *shape), generator=seeded(10)) / 16
    return scores, (torch.rand(41, *shape, generator=seeded(11)) < 0.2 + scores / 2).long()


def multilabel():
    return tied_scores(3)


def signed_column():
    scores, y = tied_scores(1)
    return 8 * scores - 4, 2 * y - 1


def with_an_absent_class():
    scores, y = multiclass()
    return scores, y % 3


def of_present_classes(score):
    return lambda scores, y: np.mean([score(y == each, scores[:, each]) for each in np.unique(y)])


def scored(score):
    return lambda scores, y: score(y.squeeze(), scores.squeeze())


def one_against_the_rest(score):
    return lambda scores, y: score(np.eye(4)[y], scores)


def rounded_down(score, edges):
    def reference(scores, y):
        return score(y, sum(scores >= edge for edge in edges))

    return reference


def roc_at_edges(scores, y):
    thresholds = np.array([np.inf, *EDGES[::-1], -np.inf])
    passes = scores >= thresholds[:, None]
    return passes[:, y == 0].mean(1), passes[:, y == 1].mean(1), thresholds


def precision_recall_at_quarters(scores, y):
    return sk.precision_recall_curve(y, np.floor(scores * 4) / 4)


def area_rows(name, score):
    quarters = [0, 0.25, 0.5, 0.75, 1]
    binned = {"like_ignite": False, "thresholds": 5}
    return [
        row(name, tied_scores, scored(score), splits=True),
        row(name, signed_column, scored(score)),
        row(name, multilabel, scored(score)),
        row(name, multiclass, one_against_the_rest(score), like_ignite=name == "AveragePrecision"),
        row(name, with_an_absent_class, of_present_classes(score), ignore_absent=True, like_ignite=False),
        row(name, tied_scores, rounded_down(score, quarters), **binned),
        row(name, multilabel, rounded_down(score, quarters), splits=name == "ROC_AUC", **binned),
        row(name, tied_scores, rounded_down(score, EDGES), thresholds=EDGES, like_ignite=False),
    ]


ROWS = [
    *area_rows("ROC_AUC", sk.roc_auc_score),
    *area_rows("AveragePrecision", sk.average_precision_score),
    row("RocCurve", tied_scores, scored(sk.roc_curve), splits=True),
    row("RocCurve", signed_column, scored(sk.roc_curve)),
    row("RocCurve", tied_scores, roc_at_edges, thresholds=EDGES, like_ignite=False),
    row("PrecisionRecallCurve", tied_scores, scored(sk.precision_recall_curve), splits=True),
    row("PrecisionRecallCurve", signed_column, scored(sk.precision_recall_curve)),
    row("PrecisionRecallCurve", tied_scores, precision_recall_at_quarters, thresholds=5, like_ignite=False),
]
