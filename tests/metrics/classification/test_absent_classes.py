"""Means that leave out the classes which are in neither the targets nor the predictions."""

import math
from functools import partial

import pytest
import torch
from sklearn import metrics as sk

from instep import metrics as m
from instep.distributed import world

from catalogue import seeded
from helpers import on_device


def computed(metric, *output):
    metric.update(output)
    return metric.compute()


def one_hot(ids, classes):
    return torch.eye(classes)[ids]


def means(classes, **options):
    matrix = m.ConfusionMatrix(classes)
    report = m.ClassificationReport(output_dict=True, **options)
    return {
        "precision": m.Precision(average="macro", **options),
        "recall": m.Recall(average=True, **options),
        "f1": m.Fbeta(1, **options),
        "shared f1": m.Fbeta(1, precision=m.Precision(), recall=m.Recall(), **options),
        **{f"report {key}": report["macro avg"][key] for key in ("precision", "recall", "f1-score")},
        "jaccard": m.mIoU(matrix, **options),
        "matrix precision": m.cmPrecision(matrix, **options),
        "matrix recall": m.cmRecall(matrix, **options),
    }


@pytest.mark.parametrize(("ignore_absent", "expected"), [(True, 1), (False, 2 / 3)])
def test_perfect_predictions_where_a_class_never_occurs(ranks, ignore_absent, expected):
    def job():
        # Of several ranks none has both classes, and the third has no samples.
        group, own = (
            m.MetricGroup(means(3, ignore_absent=ignore_absent)),
            [0, 1][world().rank :: world().size],
        )
        if own:
            group.update((on_device(one_hot(own, 3)), on_device(own)))
        return {float(result) for result in group.compute().values()}

    assert ranks.run(job) == [{expected}] * ranks.size


@pytest.mark.parametrize("seed", range(5))
def test_the_classes_are_scikit_learns_default_labels(seed):
    y_pred, y = torch.randint(12, (2, 7), generator=seeded(seed))
    scores = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}
    scores |= {"f1-score": sk.f1_score, "jaccard": sk.jaccard_score}
    for name, result in computed(
        m.MetricGroup(means(12, ignore_absent=True)), one_hot(y_pred, 12), y
    ).items():
        expected = scores[name.split()[-1]](y, y_pred, average="macro", zero_division=0)
        assert float(result) == pytest.approx(expected, abs=1e-15), name


def test_what_is_predicted_for_an_ignored_target_is_not_present():
    make = partial(m.Precision, average=True, ignore_absent=True, ignore_index=0, num_classes=4)
    assert computed(make(), [1, 2, 3], [1, 2, 0]) == 1
    # The ignored class itself is present once it is predicted for a target that counts.
    assert computed(make(), [1, 0], [1, 1]) == 1 / 2


def test_miou_leaves_out_its_ignored_class_and_the_absent_ones():
    metric = m.mIoU(m.ConfusionMatrix(5), ignore_index=0, ignore_absent=True)
    # Class 2 is predicted on a pixel of class 0, and class 3 only on one that has no class.
    assert computed(metric, [0, 1, 2, 3], [0, 1, 0, 255]) == 1 / 2


def test_labels_and_binary_classes_can_be_absent():
    multilabel = m.Recall(average=True, is_multilabel=True, ignore_absent=True)
    assert computed(multilabel, [[1, 1, 0]], [[1, 0, 0]]) == 1 / 2
    assert computed(m.Recall(average=True, ignore_absent=True), [0, 0], [0, 0]) == 1


def test_a_mean_over_no_class_is_nan_and_warns():
    with pytest.warns(RuntimeWarning, match="Every class is absent"):
        assert math.isnan(computed(m.Fbeta(1, is_multilabel=True, ignore_absent=True), [[0, 0]], [[0, 0]]))


def test_a_report_keeps_the_entry_of_an_absent_class():
    report = computed(m.ClassificationReport(output_dict=True, ignore_absent=True, num_classes=2), [0], [0])
    assert {label: row["recall"] for label, row in report.items()} == {"0": 1, "1": 0, "macro avg": 1}


@pytest.mark.parametrize("average", ["micro", "weighted"])
def test_absent_classes_never_counted_in_these(average):
    metric = m.Recall(average=average, ignore_absent=True, num_classes=9)
    assert computed(metric, [0, 1, 1, 1], [0, 0, 1, 1]) == 3 / 4


@pytest.mark.parametrize(
    "make",
    [
        m.Precision,
        partial(m.Recall, average=None),
        partial(m.Recall, average="samples", is_multilabel=True),
        partial(m.Fbeta, 1, average=False),
        partial(m.cmRecall, m.ConfusionMatrix(2), average=False),
    ],
)
def test_it_is_refused_where_there_is_no_mean_over_classes(make):
    with pytest.raises(ValueError, match="Give average=True"):
        make(ignore_absent=True)


def test_each_slice_resample_and_weighting_has_its_own_absent_classes():
    f1 = m.Fbeta(1, ignore_absent=True, num_classes=30)
    ids = torch.arange(30)
    assert computed(m.BySlice(f1, 2), ids, ids, ids // 20) == {0: 1, 1: 1}
    assert computed(m.Bootstrap(f1, resamples=20), ids, ids) == m.Interval(1, 1, 1)
    assert computed(m.Weighted(f1, 2), [0, 1, 2], [0, 1, 3], [0.1, 0.7, 0]) == 1


@pytest.mark.parametrize("make", [m.ROC_AUC, m.AveragePrecision])
def test_areas_leave_out_the_classes_without_positives(make):
    output = one_hot([0, 2], 3), torch.tensor([0, 2])
    assert computed(make(ignore_absent=True), *output) == 1
    with pytest.warns(RuntimeWarning, match="such as 1. ignore_absent=True leaves those out"):
        computed(make(), *output)
    with pytest.warns(RuntimeWarning, match="no positive targets$"):
        computed(make(ignore_absent=True), [0.2, 0.4], [0, 0])
