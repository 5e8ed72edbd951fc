"""The metrics that are made of counts: they round once, share their work, and never hide a NaN."""

import json
import math
import pickle
from collections import Counter
from fractions import Fraction

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from sklearn import metrics as sk

from instep import metrics as m
from instep.distributed import launch, world
from instep.distributed.discovery import channel_of
from instep.metrics.classification import inputs
from instep.metrics.classification.ratios import Ratios

from catalogue import seeded
from helpers import exchanges_so_far


def computed(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


def samples(seed, rows=60, classes=10):
    return torch.randn(rows, classes, generator=seeded(seed)), torch.randint(
        3, (rows,), generator=seeded(seed)
    )


def the_usual_five(classes=10):
    return {
        "accuracy": m.Accuracy(),
        "precision": m.Precision(average="macro"),
        "recall": m.Recall(average="macro"),
        "f1": m.Fbeta(1),
        "confusion": m.ConfusionMatrix(classes),
    }


def exact_macro(ratio, scores, y):
    """ratio gets a class's hits, predictions and targets."""
    predicted = scores.argmax(1)
    hits, guesses, targets = (Counter(labels.tolist()) for labels in (y[predicted == y], predicted, y))
    return float(sum(ratio(Fraction(hits[c]), guesses[c], targets[c]) for c in hits) / scores.shape[1])


@pytest.mark.parametrize("seed", range(8))
def test_means_over_classes_round_once(seed):
    scores, y = samples(seed, rows=300)
    f1 = exact_macro(lambda hits, p, t: 2 * hits / (p + t), scores, y)
    assert computed(m.Fbeta(1), scores, y) == f1
    assert computed(m.Fbeta(1, precision=m.Precision(), recall=m.Recall()), scores, y) == f1
    assert computed(m.ClassificationReport(output_dict=True), scores, y)["macro avg"]["f1-score"] == f1
    assert computed(m.Recall(average=True), scores, y) == exact_macro(lambda hits, p, t: hits / t, scores, y)
    iou = exact_macro(lambda hits, p, t: hits / (p + t - hits), scores, y)
    assert computed(m.mIoU(m.ConfusionMatrix(10, "samples")), scores, y) == iou


def test_a_sum_halfway_between_two_floats_rounds_to_the_even_one():
    # The thirds have no finite binary form, so no number of places could settle these.
    assert Ratios([1, 2, 1], [3, 3, 2**53]).sum_over(1) == 1.0
    assert Ratios([1, 2, 3], [3, 3, 2**53]).sum_over(1) == 1.0 + 2.0**-51


def test_a_hundred_thousand_classes():
    y = torch.randint(100_000, (6,), generator=seeded(0)).repeat(3)
    scores = torch.nn.functional.one_hot(torch.cat([y[:13], y[:5]]), 100_000).float()
    precision = m.Precision(average="macro")
    assert computed(precision, scores, y) == exact_macro(lambda hits, p, t: hits / p, scores, y)
    assert len(pickle.dumps(precision.state_dict())) < 4 * 8 * 100_000


def test_a_group_of_the_usual_five_reads_each_batch_once(monkeypatch):
    scores, y = samples(0)
    alone = {name: computed(metric, scores, y) for name, metric in the_usual_five().items()}
    reads, best_of = [], inputs.best_of
    monkeypatch.setattr(inputs, "best_of", lambda scores: reads.append(len(scores)) or best_of(scores))
    together = computed(m.MetricGroup(the_usual_five()), scores, y)
    assert torch.equal(together.pop("confusion"), alone.pop("confusion"))
    assert (together, reads) == (alone, [len(y)])


def test_the_usual_five_merge_in_one_frame():
    def job():
        backend, rounds = channel_of(None).backend, []
        gather, backend.add = backend.gather, None
        backend.gather = lambda frame: rounds.append(len(frame)) or gather(frame)
        group = m.MetricGroup(the_usual_five())
        computed(group, *samples(world().rank))
        del backend.gather, backend.add
        return rounds, exchanges_so_far(), group.num_samples

    assert launch(job, backend="threads", nprocs=2) == [([4096], 1, 120)] * 2


def test_scores_of_one_matrix_share_it_on_an_engine():
    engine, matrix = Engine(lambda engine, batch: batch), m.ConfusionMatrix(2)
    for name, metric in {"matrix": matrix, "iou": m.mIoU(matrix), "accuracy": m.cmAccuracy(matrix)}.items():
        metric.attach(engine, name)
    state = engine.run([(torch.eye(2)[[0, 0, 1, 1]], torch.tensor([0, 1, 1, 1]))] * 2, max_epochs=2)
    assert state.metrics.pop("matrix").tolist() == [[2, 0], [2, 4]]
    assert state.metrics == {"iou": 7 / 12, "accuracy": 3 / 4}


def test_tables_of_counts_leave_nan_out():
    with pytest.warns(RuntimeWarning, match="predictions of NaN: 1 on rank 0"):
        matrix = computed(m.ConfusionMatrix(2), [[math.nan, 0], [0, 1], [math.nan, 0]], [0, 1, 255])
    assert matrix.tolist() == [[0, 0], [0, 1]]
    with pytest.warns(RuntimeWarning, match="predictions of NaN: 1 on rank 0"):
        matrices = computed(m.MultiLabelConfusionMatrix(2), [[math.nan, 0], [1, 1]], [[0, 0], [1, 1]])
    assert matrices.tolist() == [[[0, 0], [0, 1]], [[1, 0], [0, 1]]]


@pytest.mark.parametrize(
    "make",
    [
        m.Precision,
        m.MatthewsCorrCoef,
        lambda: m.Fbeta(1),
        lambda: m.ConfusionMatrix(2, "recall"),
        lambda: m.IoU(m.ConfusionMatrix(2)),
        lambda: m.ConfusionMatrix(2).double().mean(),
        lambda: m.MetricsLambda(lambda text: json.loads(text)["0"]["recall"], m.ClassificationReport()),
    ],
)
def test_floats_made_of_counts_show_a_nan(make):
    with pytest.warns(RuntimeWarning, match="predictions of NaN: 1 on rank 0"):
        result = computed(make(), [[math.nan, 0], [0, 1], [1, 0]], [0, 1, 0])
    assert torch.as_tensor(result).isnan().all()


def test_a_confusion_matrix_drops_only_whole_targets_that_are_out_of_range():
    assert computed(m.ConfusionMatrix(2), [[0, 1]] * 4, [-1.0, 2.0, 255.0, 1.0]).tolist() == [[0, 0], [0, 1]]
    with pytest.raises(ValueError, match=r"targets that are not whole, such as 0\.5"):
        computed(m.ConfusionMatrix(2), [[0, 1]], [0.5])


def test_a_result_is_not_the_state():
    matrix = m.ConfusionMatrix(2)
    computed(matrix, [[0, 1]], [1]).add_(100)
    assert computed(matrix, [[0, 1]], [1]).tolist() == [[0, 0], [0, 2]]


@pytest.mark.parametrize(
    ("make", "y_pred", "y", "message"),
    [
        (lambda: m.ConfusionMatrix(3), (4, 2), (4,), r"\(N, 3, ...\).* has 2 classes"),
        (lambda: m.ConfusionMatrix(2), (4,), (5,), r"got \(4,\) and \(5,\)"),
        (
            lambda: m.MultiLabelConfusionMatrix(3),
            (4, 2),
            (4, 2),
            "num_classes=3, but this batch has 2 labels",
        ),
        (m.CohenKappa, (4, 3), (4, 3), r"with num_classes= labels of any one shape, got \(4, 3\)"),
        (m.CohenKappa, (4,), (5,), r"got \(4,\) and \(5,\)"),
        (m.MatthewsCorrCoef, (4,), (4, 3), r"scores \(N, classes, ...\) and labels"),
        (m.MatthewsCorrCoef, (4, 3, 1), (4,), r"scores \(N, classes, ...\) and labels"),
    ],
)
def test_a_wrong_shape_raises_at_update_and_changes_nothing(make, y_pred, y, message):
    metric = make()
    with pytest.raises(ValueError, match=message):
        metric.update((torch.zeros(y_pred), torch.zeros(y)))
    with pytest.raises(NotComputableError):
        metric.compute()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: m.Precision(average="mean"), ValueError, "average must be one of"),
        (lambda: m.Recall(average="samples"), ValueError, "needs is_multilabel"),
        (lambda: m.Fbeta(0), ValueError, "beta must be above 0"),
        (lambda: m.Fbeta(math.inf), ValueError, "beta must be finite"),
        (lambda: m.Fbeta(1, precision=m.Precision(average=True)), ValueError, "must have average=False"),
        (lambda: m.Fbeta(1, recall=m.Recall(), device="cpu"), ValueError, "give device to them"),
        (lambda: m.Fbeta(1, recall=ignite.metrics.Recall()), TypeError, "must be instep's Recall"),
        (lambda: m.ClassificationReport(labels=["a", "a"]), ValueError, "labels must differ"),
        (lambda: m.TopKCategoricalAccuracy(0), ValueError, "k must be at least 1"),
        (lambda: m.CohenKappa(weights="cubic"), ValueError, "weights must be one of"),
        (lambda: m.ConfusionMatrix(1), ValueError, "num_classes must be at least 2"),
        (lambda: m.ConfusionMatrix(2, "macro"), ValueError, "average must be one of"),
        (lambda: m.IoU(ignite.metrics.ConfusionMatrix(2)), TypeError, "must be instep's ConfusionMatrix"),
        (lambda: m.DiceCoefficient(m.ConfusionMatrix(2), 2), ValueError, "a class from 0 to 1, got 2"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_fbeta_takes_its_inputs_from_the_one_metric_it_is_given():
    engine = Engine(lambda engine, batch: {"pair": ([[1, 0], [1, 1]], [[1, 1], [0, 1]])})
    precision = m.Precision(lambda output: output["pair"], is_multilabel=True)
    m.Fbeta(1, precision=precision).attach(engine, "f1")
    assert engine.run([0]).metrics == {"f1": 2 / 3}


def test_fbeta_refuses_a_precision_and_a_recall_of_different_data():
    precision, recall = m.Precision(), m.Recall()
    precision.update(([1], [0]))
    with pytest.raises(ValueError, match="must see the same predictions and targets"):
        computed(m.Fbeta(1, precision=precision, recall=recall), [1], [1])


def test_a_report_needs_a_label_for_each_class():
    with pytest.raises(ValueError, match="2 labels for 10 classes"):
        computed(m.ClassificationReport(labels=["a", "b"]), *samples(0))


@pytest.mark.parametrize("weights", [None, "linear", "quadratic"])
def test_kappa_weighs_by_the_values_of_labels(weights):
    y_pred, y = [-2, 0, 7, 7, 3, 0], [-2, 3, 7, 0, 3, 5]
    expected = sk.cohen_kappa_score(y, y_pred, labels=range(-2, 8), weights=weights)
    assert computed(m.CohenKappa(weights=weights), y_pred, y) == pytest.approx(expected, rel=1e-12)


def test_kappa_with_classes_leaves_out_other_targets():
    kappa = m.CohenKappa(weights="linear", num_classes=2)
    assert computed(kappa, [0, 1, 1, 1, 9], [0, 0, 1, 1, 255]) == 1 / 2
    assert kappa.num_samples == 4


@pytest.mark.parametrize("make", [m.CohenKappa, m.MatthewsCorrCoef])
def test_agreement_at_its_limits(make):
    assert computed(make(), [1, 1], [1, 1]) == 0
    assert computed(make(), [-1, 1, 1], [-1, 1, 1]) == 1
    assert computed(make(), [[0], [1]], [1, 0]) == -1
    with pytest.warns(RuntimeWarning, match="predictions of NaN"):
        assert math.isnan(computed(make(), [math.nan, 1, 0], [1, 1, 0]))


@pytest.mark.parametrize(
    ("make", "y_pred", "y", "message"),
    [
        (m.CohenKappa, [0.75], [1], "predictions that are not whole, such as 0.75"),
        (m.CohenKappa, [1], [math.nan], "targets that are not whole, such as nan"),
        (lambda: m.CohenKappa(num_classes=2), [5], [1], "predictions outside 0 to 1, such as 5"),
        (m.MatthewsCorrCoef, [[0, 1]], [2], "targets outside 0 to 1, such as 2"),
    ],
)
def test_agreement_refuses_what_is_no_label(make, y_pred, y, message):
    with pytest.raises(ValueError, match=message):
        computed(make(), y_pred, y)
