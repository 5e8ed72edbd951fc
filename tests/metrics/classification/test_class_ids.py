"""Class ids as predictions, where num_classes is given."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from instep import metrics as m
from instep.distributed import world
from instep.metrics.classification import inputs

from catalogue import assert_close, seeded
from helpers import error_of, on_device

MAKERS = {
    "Accuracy": m.Accuracy,
    "Precision": m.Precision,
    "Recall": partial(m.Recall, average="macro"),
    "Fbeta": partial(m.Fbeta, 2),
    "ClassificationReport": partial(m.ClassificationReport, output_dict=True),
    "ConfusionMatrix": m.ConfusionMatrix,
    "mIoU": lambda num_classes: m.mIoU(m.ConfusionMatrix(num_classes)),
    "CohenKappa": partial(m.CohenKappa, weights="linear"),
    "MatthewsCorrCoef": m.MatthewsCorrCoef,
}
for_each_metric = pytest.mark.parametrize("name", MAKERS)


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def ids_and_scores(classes, *shape):
    ids, y = torch.randint(classes, (2, *shape), generator=seeded(0))
    return (ids, y), (torch.eye(classes)[ids].movedim(-1, 1), y)


@pytest.mark.parametrize(
    ("classes", "shape"), [(2, (30,)), (7, (30,)), (7, (3, 4, 5)), (7, (9, 7)), (5, (9000,))]
)
@for_each_metric
def test_ids_give_the_bits_of_one_hot_scores(name, classes, shape):
    make, ((ids, y), scores) = partial(MAKERS[name], num_classes=classes), ids_and_scores(classes, *shape)
    plain = make() if name in ("ConfusionMatrix", "mIoU") else MAKERS[name]()
    expected = computed(plain, scores, scores)
    assert_close(computed(make(), (ids, y), scores), expected, 0, typed=True)
    assert_close(computed(make(), (ids.float(), y), (ids.to(torch.uint8), y)), expected, 0, typed=True)


def test_an_id_out_of_range_raises_on_all_ranks(ranks):
    def job():
        output = on_device([0, 3 if world().rank == world().size - 1 else 2]), on_device([0, 1])
        return [error_of(computed, make(num_classes=3), output) for make in MAKERS.values()]

    for errors in ranks.run(job):
        for name, error in zip(MAKERS, errors, strict=True):
            assert error.startswith(f"ValueError: {name} was given predictions ")
            assert f"0 to 2, such as 3: 1 on rank {ranks.size - 1}" in error


@pytest.mark.parametrize("bad", [-1, 0.5, math.inf, 2**40])
@for_each_metric
def test_what_is_no_class_id_is_refused(name, bad):
    with pytest.raises(ValueError, match=f"predictions .* 0 to 2, such as {bad}"):
        computed(MAKERS[name](num_classes=3), ([bad, 1], [0, 1]))


@pytest.mark.parametrize("name", ["Accuracy", "MatthewsCorrCoef"])
def test_a_target_out_of_range_is_still_refused(name):
    with pytest.raises(ValueError, match="targets outside 0 to 2, such as 3"):
        computed(MAKERS[name](num_classes=3), ([0, 1], [0, 3]))


def test_anything_may_be_predicted_for_a_target_that_is_left_out():
    output = [0, 2, -100], [0, 1, -100]
    assert computed(m.Accuracy(num_classes=3, ignore_index=-100), output) == 1 / 2
    assert computed(m.ConfusionMatrix(3), output).tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 0]]


def test_nan_is_no_id_but_spoils_the_result():
    with pytest.warns(RuntimeWarning, match="predictions of NaN: 1 on rank 0"):
        assert math.isnan(computed(m.Accuracy(num_classes=3), ([math.nan, 1], [0, 1])))


@pytest.mark.parametrize("output", [([0, 2], [0, 1]), ([0, 1], [0, 2])])
@pytest.mark.parametrize("name", ["Accuracy", "Precision", "Recall", "Fbeta", "ClassificationReport"])
def test_ids_without_num_classes_name_the_cure(name, output):
    with pytest.raises(ValueError, match="class ids need a metric with num_classes="):
        computed(MAKERS[name](), output)


@for_each_metric
def test_scores_must_have_that_many_classes(name):
    with pytest.raises(ValueError, match=r"num_classes=3.* 4 classes"):
        MAKERS[name](num_classes=3).update((torch.eye(4), torch.arange(4)))


def test_binary_scores_name_their_cure():
    with pytest.raises(ValueError, match="scores need a threshold"):
        computed(m.Accuracy(), ([0.75], [1]))


@pytest.mark.parametrize("rows", [torch.eye(4, 3), torch.ones(4, 3).tril(), torch.eye(2).repeat(2, 1)])
@for_each_metric
def test_one_hot_or_multilabel_rows_do_not_pass_for_ids_in_silence(name, rows):
    with pytest.warns(RuntimeWarning, match=r"look one-hot or multilabel.*argmax\(1\)"):
        computed(MAKERS[name](num_classes=rows.shape[1]), (rows, rows))


def test_one_hot_masks_are_noticed_with_their_classes_last():
    masks = torch.eye(4, 3)[None]
    with pytest.warns(RuntimeWarning, match=r"argmax\(-1\)"):
        computed(m.ConfusionMatrix(3), (masks, masks))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ids", [[[0, 1, 0]], [[0, 1, 0], [0, 0, 1], [2, 1, 0]], [[0, 1], [1, 0], [1, 1]]])
def test_sequences_may_have_as_many_ids_as_there_are_classes(ids):
    assert computed(m.Accuracy(num_classes=len(ids[0])), (ids, ids)) == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (partial(m.Accuracy, num_classes=1), ValueError, "at least 2"),
        (partial(m.Recall, num_classes=2**60), ValueError, "too much memory"),
        (partial(m.MatthewsCorrCoef, num_classes=2.0), TypeError, "must be an integer"),
        (partial(m.Precision, num_classes=3, is_multilabel=True), ValueError, "is for class ids"),
        (partial(m.Fbeta, 1, precision=m.Precision(), num_classes=3), ValueError, "give num_classes to them"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@for_each_metric
def test_num_classes_may_be_numpys(name):
    output = [0, 2, 2], [0, 1, 2]
    assert_close(*(computed(MAKERS[name](num_classes=each), output) for each in (np.int64(3), 3)), 0)


def test_counts_are_not_added_to_kept_labels_from_an_older_state():
    kept, counted = m.MatthewsCorrCoef(), m.MatthewsCorrCoef(num_classes=3)
    kept.update(([0, 1], [0, 1]))
    counted.load_state_dict(kept.state_dict() | {"configuration": {}})
    with pytest.raises(ValueError, match="has had labels so far, but this batch has 3 classes"):
        counted.update(([0, 1], [0, 1]))


def members():
    return {"binary": m.Precision(), "two": m.Precision(num_classes=2), "matrix": m.ConfusionMatrix(2)}


def test_each_member_of_a_group_reads_zeros_and_ones_in_its_own_way():
    output, together = ([0, 1, 1, 1], [0, 0, 1, 1]), members()
    results = computed(m.MetricGroup(together), output)
    expected = {"binary": 2 / 3, "two": [1, 2 / 3], "matrix": [[1, 1], [0, 2]]}
    assert {name: result.tolist() for name, result in results.items()} == expected
    for name, metric in together.items():
        assert metric.state_dict()["content"]["layout"] == (
            "binary labels" if name == "binary" else "2 classes"
        )


def test_a_group_reads_scores_once_with_and_without_num_classes(monkeypatch):
    reads, best_of = [], inputs.best_of
    monkeypatch.setattr(inputs, "best_of", lambda scores: reads.append(len(scores)) or best_of(scores))
    computed(m.MetricGroup(members()), ids_and_scores(2, 30)[1])
    assert reads == [30]


@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_matrix_reads_ids_by_its_latest_number_of_classes(in_a_group):
    matrix = m.ConfusionMatrix(2)
    metric = m.MetricGroup({"matrix": matrix}) if in_a_group else matrix
    metric.update(([1], [1]))
    matrix.num_classes = 3
    metric.reset()
    metric.update(([2], [2]))
    assert matrix.compute().diagonal().tolist() == [0, 0, 1]
