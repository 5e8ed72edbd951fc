import math
from fractions import Fraction
from functools import partial
from operator import itemgetter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.exceptions import NotComputableError
from sklearn import metrics as sk
from torch.nn.functional import cross_entropy

import instep.metrics as m
from instep.distributed import world
from instep.metrics import Weighted

from catalogue import assert_close, seeded
from helpers import error_of, mine, on_device, rise_in_memory

N = 200
WEIGHTS = torch.rand(N, generator=seeded(1), dtype=torch.float64) * (torch.arange(N) % 9 != 0)
SCORES, CLASSES = torch.randn(N, 4, generator=seeded(2)), torch.randint(4, (N,), generator=seeded(3))
TIED, BINARY = (SCORES[:, 0] * 4).round() + CLASSES % 2, CLASSES % 2
LABELS = (SCORES > 0).long(), torch.randint(2, (N, 4), generator=seeded(4))
VALUES = SCORES[:, 0].double() + 5, (SCORES[:, 0] + SCORES[:, 1] / 2).double() + 5
MULTICLASS, RATINGS = (SCORES, CLASSES), (SCORES.argmax(1), CLASSES)


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def of_labels(score, **options):
    return lambda y, scores, **weights: score(y, scores.argmax(1), **options, **weights)


def by_averages(make, score):
    for average in ("macro", "micro", "weighted", None):
        yield partial(make, average=average), MULTICLASS, of_labels(score, average=average)
        yield partial(make, average=average), (LABELS[0][:, 0], BINARY), partial(score, average=average)
        yield partial(make, average=average, is_multilabel=True), LABELS, partial(score, average=average)


def in_quarters(score):
    return lambda y, scores, **weights: score(y, np.floor(scores * 4), **weights)


def pearson(y, y_pred, sample_weight):
    covariances = np.cov(y, y_pred, aweights=sample_weight)
    return covariances[0, 1] / math.sqrt(covariances[0, 0] * covariances[1, 1])


WITH_SAMPLE_WEIGHT = [
    (m.Accuracy, MULTICLASS, of_labels(sk.accuracy_score)),
    (partial(m.Accuracy, is_multilabel=True), LABELS, sk.accuracy_score),
    (partial(m.TopKCategoricalAccuracy, 2), MULTICLASS, partial(sk.top_k_accuracy_score, k=2)),
    *by_averages(m.Precision, sk.precision_score),
    *by_averages(m.Recall, sk.recall_score),
    *by_averages(partial(m.Fbeta, 2), partial(sk.fbeta_score, beta=2)),
    (
        partial(m.Recall, average="samples", is_multilabel=True),
        LABELS,
        partial(sk.recall_score, average="samples", zero_division=0),
    ),
    (partial(m.ConfusionMatrix, 4), MULTICLASS, of_labels(sk.confusion_matrix)),
    (partial(m.ConfusionMatrix, 4, "recall"), MULTICLASS, of_labels(sk.confusion_matrix, normalize="true")),
    (
        partial(m.ConfusionMatrix, 4, "precision"),
        MULTICLASS,
        of_labels(sk.confusion_matrix, normalize="pred"),
    ),
    (partial(m.ConfusionMatrix, 4, "samples"), MULTICLASS, of_labels(sk.confusion_matrix, normalize="all")),
    (partial(m.MultiLabelConfusionMatrix, 4), LABELS, sk.multilabel_confusion_matrix),
    (lambda: m.IoU(m.ConfusionMatrix(4)), MULTICLASS, of_labels(sk.jaccard_score, average=None)),
    (lambda: m.cmRecall(m.ConfusionMatrix(4)), MULTICLASS, of_labels(sk.balanced_accuracy_score)),
    *(
        (
            partial(m.CohenKappa, weights=kind, num_classes=classes),
            RATINGS,
            partial(sk.cohen_kappa_score, weights=kind),
        )
        for kind in (None, "linear", "quadratic")
        for classes in (None, 4)
    ),
    (m.MatthewsCorrCoef, MULTICLASS, of_labels(sk.matthews_corrcoef)),
    (m.MatthewsCorrCoef, RATINGS, sk.matthews_corrcoef),
    (m.ROC_AUC, (TIED, BINARY), sk.roc_auc_score),
    (m.ROC_AUC, (SCORES, LABELS[1]), sk.roc_auc_score),
    (partial(m.ROC_AUC, thresholds=5), (TIED.sigmoid(), BINARY), in_quarters(sk.roc_auc_score)),
    (m.AveragePrecision, (TIED, BINARY), sk.average_precision_score),
    (
        partial(m.AveragePrecision, thresholds=5),
        (TIED.sigmoid(), BINARY),
        in_quarters(sk.average_precision_score),
    ),
    (m.RocCurve, (TIED, BINARY), sk.roc_curve),
    (m.PrecisionRecallCurve, (TIED, BINARY), sk.precision_recall_curve),
    (m.MeanAbsoluteError, VALUES, sk.mean_absolute_error),
    (m.MeanSquaredError, VALUES, sk.mean_squared_error),
    (m.RootMeanSquaredError, VALUES, sk.root_mean_squared_error),
    (m.regression.R2Score, VALUES, sk.r2_score),
    (m.regression.MedianAbsoluteError, VALUES, sk.median_absolute_error),
    (m.regression.MeanAbsoluteRelativeError, VALUES, sk.mean_absolute_percentage_error),
    (m.regression.PearsonCorrelation, VALUES, pearson),
    (
        lambda: m.Loss(partial(cross_entropy, reduction="none")),
        (SCORES.double(), CLASSES),
        lambda y, scores, **weights: sk.log_loss(y, torch.tensor(scores).softmax(1), **weights),
    ),
    (
        lambda: m.NDCG(4, False, gain_function="linear_rank")[0],
        (SCORES, LABELS[1]),
        sk.ndcg_score,
    ),
]


@pytest.mark.parametrize(("make", "pair", "reference"), WITH_SAMPLE_WEIGHT)
def test_agrees_with_scikit_learn(make, pair, reference):
    y_pred, y = pair
    batches = zip(y_pred.split(64), y.split(64), WEIGHTS.split(64), strict=True)
    expected = reference(y.numpy(), y_pred.numpy(), sample_weight=WEIGHTS.numpy())
    assert_close(computed(Weighted(make(), 2), *batches), expected, 1e-12)


FLOATS = st.floats(allow_nan=False, allow_infinity=False)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(FLOATS, st.floats(5e-324, allow_infinity=False)), min_size=1, max_size=8))
def test_a_mean_is_rounded_once_at_any_size_of_values_and_weights(samples):
    total = sum(Fraction(value) * Fraction(weight) for value, weight in samples)
    expected = float(total / sum(Fraction(weight) for _, weight in samples))
    outputs = [([0.0], [value], [weight]) for value, weight in samples]
    assert computed(Weighted(m.regression.MeanError(), 2), *outputs) == expected


def test_nothing_is_left_of_a_count_that_is_zero():
    """Rounded counts would leave class 0 a hit of 1e-17, and so a precision of 1."""
    output = [1, 1, 1], [1, 0, 1], [0.1, 0.2, 0.7]
    assert computed(Weighted(m.Precision(average=None), 2), output)[0] == 0
    labels = [[1, 1], [1, 1], [1, 0]], [[1, 1], [0, 1], [1, 1]], [0.1, 0.2, 0.7]
    assert computed(Weighted(m.MultiLabelConfusionMatrix(2), 2), labels)[:, 0, 0].tolist() == [0, 0]


@pytest.mark.parametrize(("classes", "side"), [(3, 5), (9, 2)], ids=["more pixels than cells", "fewer"])
def test_a_weight_covers_all_pixels(classes, side):
    scores = torch.randn(6, classes, side, side, generator=seeded(5))
    masks, weights = torch.randint(classes, (6, side, side), generator=seeded(6)), WEIGHTS[:6]
    of_pixels = {"sample_weight": weights.repeat_interleave(side * side), "labels": range(classes)}
    pixels = masks.flatten(), scores.argmax(1).flatten()
    group = m.MetricGroup({"matrix": m.ConfusionMatrix(classes), "recall": m.Recall()})
    expected = {
        "matrix": sk.confusion_matrix(*pixels, **of_pixels),
        "recall": sk.recall_score(*pixels, average=None, zero_division=0, **of_pixels),
    }
    assert_close(computed(Weighted(group, 2), (scores, masks, weights)), expected, 1e-12)


def flat_tokens(output):
    kept = output[1] != -100
    return output[0][kept], output[1][kept]


def token_losses(logits, y):
    return cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none")


def losses_by_sentence(logits, y):
    return cross_entropy(logits.transpose(1, 2), y, reduction="none")


def counted(y):
    return (y != -100).sum()


@pytest.mark.parametrize(
    "make",
    [
        lambda: m.Accuracy(flat_tokens),
        lambda: m.Accuracy(m.Accuracy.get_sequence_transform(-100, itemgetter(0, 1))),
        lambda: m.Perplexity(lambda output: (output[0].transpose(1, 2), output[1])),
        lambda: m.Loss(token_losses, itemgetter(0, 1), batch_size=counted),
        lambda: m.Loss(losses_by_sentence, itemgetter(0, 1), batch_size=counted),
        lambda: m.Loss(token_losses, itemgetter(0, 1)),
    ],
)
def test_a_weight_covers_all_tokens_also_where_a_transform_drops_some(make):
    logits = torch.randn(3, 4, 5, generator=seeded(7), dtype=torch.float64)
    first = torch.tensor([[1, 2, 3, 4], [0, -100, -100, -100], [-100] * 4])
    # As many tokens as sentences, but not one in each.
    second = torch.tensor([[*logits[0].argmax(1).tolist()[:3], -100], [-100] * 4, [-100] * 4])
    weights, plain = torch.tensor([3, 1, 2]), make()
    for y in (first, second):
        plain.update(
            plain._output_transform((logits.repeat_interleave(weights, 0), y.repeat_interleave(weights, 0)))
        )
    assert (
        computed(Weighted(make(), 2), (logits, first, weights), (logits, second, weights)) == plain.compute()
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make", [m.MeanSquaredError, m.regression.MedianAbsoluteError, m.Accuracy, m.ROC_AUC]
)
def test_a_weight_of_zero_leaves_the_sample_out_whatever_it_holds(make):
    metric = Weighted(make(), 2)
    result = computed(metric, ([1.0, math.nan, 1.0, math.inf], [1.0, 0.0, 0.0, 77.0], [2, 0, 1, -0.0]))
    assert result == computed(make(), ([1.0, 1.0, 1.0], [1.0, 1.0, 0.0]))
    assert metric.num_samples == 2


def test_a_nan_with_a_weight_spoils_the_result():
    with pytest.warns(RuntimeWarning, match="MeanSquaredError was given samples with NaN: 1 on rank 0"):
        assert math.isnan(
            computed(Weighted(m.MeanSquaredError(), 2), ([1.0, math.nan], [1.0, 0.0], [2, 0.5]))
        )
    trace = Weighted(m.ConfusionMatrix(2), 2).trace()
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert math.isnan(computed(trace, ([[1.0, 0.0], [math.nan, 0.0]], [0, 0], [0.5, 0.5])))


def test_without_any_weight_there_is_no_result():
    with pytest.raises(NotComputableError):
        computed(Weighted(m.Accuracy(), 2), ([1], [1], [0]))


@pytest.mark.parametrize("bad", [-1.0, math.inf, math.nan])
def test_a_bad_weight_raises_on_all_ranks(bad, ranks):
    def job():
        metric = Weighted(m.Accuracy(), "weight")
        weight = bad if world().rank == world().size - 1 else 1.0
        metric.update(
            {"y_pred": on_device([1, 0]), "y": on_device([1, 1]), "weight": on_device([1.0, weight])}
        )
        error = error_of(metric.compute)
        metric.reset()
        return error, computed(metric, {"y_pred": [mine([1], 0)], "y": [1], "weight": [mine([3], 1)]})

    for error, after_reset in ranks.run(job):
        assert error.startswith("ValueError: Accuracy was given weights that are negative or not finite")
        assert f"1 on rank {ranks.size - 1}" in error
        assert after_reset == 3 / (ranks.size + 2)


def test_nested_weights_multiply_and_two_negative_ones_do_not_cancel():
    assert computed(Weighted(Weighted(m.Accuracy(), 2), 3), ([1, 0], [1, 1], [2, 0.5], [3, 4])) == 0.75
    with pytest.raises(ValueError, match="negative"):
        computed(Weighted(Weighted(m.Accuracy(), 2), 3), ([1], [1], [-2], [-3]))


@pytest.mark.slow
def test_a_matrix_of_a_thousand_classes_is_small():
    metric, generator = Weighted(m.ConfusionMatrix(1000), 2), seeded(8)
    scores = torch.eye(1000)
    batches = [
        (scores, (torch.arange(1000) + step) % 1000, torch.rand(1000, generator=generator).double() / 3)
        for step in range(1000)
    ]
    results = []
    assert rise_in_memory(lambda: results.append(computed(metric, *batches))) < 200
    assert results[0].count_nonzero() > 999_000
    assert results[0][7, 0] == batches[7][2][0]


@pytest.mark.parametrize(
    ("error", "weight"),
    [(0.1, 0.3), (-1e-160, 1e-160), (1e-300, 1e-300), (1e300, 1e300), (1e305, 1e-5), (5e-324, 0.3)],
)
def test_no_product_with_a_weight_is_rounded(error, weight):
    errors, weights = [error, 3 * error, 0.0], [weight, 7 * weight, weight]
    metric = Weighted(m.regression.MeanError(), 2)
    metric.update(([0.0] * 3, errors, weights))
    total = sum(Fraction(e) * Fraction(w) for e, w in zip(errors, weights, strict=True))
    assert metric.compute() == float(total / sum(map(Fraction, weights)))


def test_batches_that_are_like_the_last_one_count_as_any_other():
    y_pred, y, weights = torch.rand(3, 8, 4, generator=seeded(9))
    # The first has one tensor twice, which says nothing of the places in the next.
    batches = [(y[0], y[0], weights[0]), *zip(y_pred[1:], y[1:], weights[1:], strict=True)]
    metric = Weighted(inner := m.regression.MeanError(), 2)
    assert computed(metric, *batches) == computed(Weighted(m.regression.MeanError(), 2), *map(list, batches))
    with pytest.raises(ValueError, match="4 rows for 3 samples"):
        metric.update((y_pred[0], y[0], weights[0, :3]))
    metric.reset()
    inner._output_transform = lambda output: (output[1], output[0])
    assert computed(metric, batches[1]) == -computed(Weighted(m.regression.MeanError(), 2), batches[1])
