"""Ways in which ignite's metrics are used, beyond what it documents."""

import math
from fractions import Fraction

import ignite.metrics
import ignite.metrics.regression
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from sklearn.metrics import top_k_accuracy_score

from instep import metrics
from instep.distributed import world
from instep.metrics import reinit__is_reduced, sync_all_reduce
from instep.metrics.regression._base import _BaseRegression

from catalogue import assert_close, seeded
from helpers import on_device


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def test_top_k_takes_batches_with_different_numbers_of_candidates():
    batches = [(torch.rand(size, size, generator=seeded(size)), torch.arange(size)) for size in (8, 5)]
    hits = sum(top_k_accuracy_score(y, scores, k=2, normalize=False) for scores, y in batches)
    assert computed(metrics.TopKCategoricalAccuracy(2), *batches) == hits / 13


def test_a_squeezed_batch_of_one():
    assert computed(metrics.MeanAbsoluteError(), (torch.ones(1, 1).squeeze(), torch.tensor([4.0]))) == 3


@pytest.mark.parametrize(
    "name", ["MedianAbsoluteError", "MedianAbsolutePercentageError", "MedianRelativeAbsoluteError"]
)
def test_medians_take_several_outputs(name):
    output = tuple(torch.rand(7, 4, generator=seeded(seed), dtype=torch.float64) for seed in (1, 2))
    ours, theirs = (computed(getattr(m.regression, name)(), output) for m in (metrics, ignite.metrics))
    assert ours == pytest.approx(theirs, rel=1e-12)


def test_a_score_refuses_a_matrix_whose_own_compute_it_would_pass_over():
    class WithoutBackground(metrics.ConfusionMatrix):
        def compute(self):
            return super().compute()[1:, 1:]

    with pytest.raises(TypeError, match="would pass over its own compute"):
        metrics.mIoU(WithoutBackground(3))


def test_nan_reaches_a_numpy_result():
    metric = metrics.EpochMetric(lambda y_pred, y: np.ones(2, np.float32))
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert np.isnan(computed(metric, ([math.nan, 1.0], [0, 1]))).all()


def test_a_running_average_of_counts_is_float64():
    batch = torch.eye(2), torch.tensor([0, 1])
    assert computed(metrics.RunningAverage(metrics.ConfusionMatrix(2)), batch, batch).dtype == torch.float64


def own_share(batches):
    return batches[world().rank :: world().size]


def in_twos(*columns):
    return list(zip(*(column.split(2) for column in columns), strict=True))


BINARY = torch.tensor([[1], [0], [1], [1], [1]]), torch.tensor([[1], [1], [0], [1], [1]])
SCORES, CLASSES = torch.rand(5, 4, generator=seeded(0)), torch.tensor([0, 3, 1, 1, 2])
VECTORS = torch.rand(5, 4, generator=seeded(1))
# What builds the metric, its samples, and which of the two sides ignite lets one squeeze.
SQUEEZABLE = {
    "Accuracy": (lambda m: m.Accuracy(), BINARY, (True, True)),
    "Precision": (lambda m: m.Precision(average=None), BINARY, (True, True)),
    "Recall": (lambda m: m.Recall(), BINARY, (True, True)),
    "Fbeta": (lambda m: m.Fbeta(2), BINARY, (True, True)),
    "TopK": (lambda m: m.TopKCategoricalAccuracy(2), (SCORES, CLASSES), (False, True)),
    "MAE": (lambda m: m.MeanAbsoluteError(), (SCORES, VECTORS), (True, False)),
    "RMSE": (
        lambda m: m.RootMeanSquaredError(),
        (SCORES.view(5, 2, 1, 2), VECTORS.view(5, 2, 1, 2)),
        (True, False),
    ),
    "MeanPairwiseDistance": (lambda m: m.MeanPairwiseDistance(), (SCORES, VECTORS), (True, False)),
}


def squeezed(name):
    _, columns, sides = SQUEEZABLE[name]
    return [
        tuple(each.squeeze() if side else each for each, side in zip(batch, sides, strict=True))
        for batch in in_twos(*columns)
    ]


@pytest.mark.parametrize("name", SQUEEZABLE)
def test_squeezed_batches_as_in_ignite(name):
    ours, theirs = (computed(SQUEEZABLE[name][0](m), *squeezed(name)) for m in (metrics, ignite.metrics))
    assert_close(ours, theirs, 1e-6)


def test_squeezed_batches_count_as_whole_ones(ranks):
    def job():
        return [
            computed(make(metrics), *(tuple(map(on_device, batch)) for batch in own_share(squeezed(name))))
            for name, (make, _, _) in SQUEEZABLE.items()
        ]

    whole = [computed(make(metrics), columns) for make, columns, _ in SQUEEZABLE.values()]
    assert_close(ranks.run(job), [whole] * ranks.size, 0)


def test_a_group_passes_over_ids(ranks):
    def build():
        matrix = metrics.ConfusionMatrix(4)
        return metrics.MetricGroup(
            {"top": metrics.TopKCategoricalAccuracy(2), "miou": metrics.mIoU(matrix), "h": metrics.Entropy()}
        )

    def job():
        return computed(build(), *own_share(in_twos(SCORES, CLASSES, torch.arange(5))))

    assert_close(ranks.run(job), [computed(build(), (SCORES, CLASSES))] * ranks.size, 0)


def test_ranks_merge_under_another_default_device(ranks):
    def job():
        batches = own_share(in_twos(SCORES, CLASSES))
        with torch.device("meta"):
            return computed(metrics.mIoU(metrics.ConfusionMatrix(4)), *batches).item()

    whole = computed(metrics.mIoU(metrics.ConfusionMatrix(4)), (SCORES, CLASSES))
    assert ranks.run(job) == [whole.item()] * ranks.size


def test_a_list_of_single_samples_is_not_taken_for_logits_and_ids():
    with pytest.raises(ValueError, match="got a list of 3"):
        metrics.Entropy().update([torch.ones(4, 2)] * 3)


@pytest.mark.parametrize("names", [["Accuracy", "ConfusionMatrix"], ["ConfusionMatrix", "Accuracy"]])
def test_a_group_refuses_ids_if_a_member_does(names):
    members = {"Accuracy": metrics.Accuracy(), "ConfusionMatrix": metrics.ConfusionMatrix(4)}
    with pytest.raises(ValueError, match="got a tuple of 3"):
        metrics.MetricGroup({name: members[name] for name in names}).update((SCORES, CLASSES, CLASSES))


def test_attributes_hold_this_ranks_own_state(ranks):
    def job():
        rank = world().rank
        matrix, average = metrics.ConfusionMatrix(2), metrics.Average()
        at_first = matrix.confusion_matrix.tolist(), average.accumulator.item(), average.num_examples
        for _ in range(rank):
            matrix.update((on_device([[0, 1]]), on_device([0])))
            average.update(2.5)
        return at_first, (matrix.confusion_matrix.tolist(), average.accumulator.item(), average.num_examples)

    assert ranks.run(job) == [
        (([[0, 0], [0, 0]], 0, 0), ([[0, rank], [0, 0]], 2.5 * rank, rank)) for rank in range(ranks.size)
    ]


def test_attributes_count_a_loaded_state_once(ranks):
    def job():
        saved, loaded = metrics.Average(), metrics.Average()
        saved.update(1)
        loaded.load_state_dict(saved.state_dict())
        return loaded.num_examples

    assert sum(ranks.run(job)) == ranks.size


TEXTS = [list("abcd"), list("abd")], [[list("abcx")], [list("abdd")]]
RELEVANCES = SCORES, torch.tensor([[0, 2, 1, 0], [0, 0, 0, 0], [3, 1, 0, 0], [0, 0, 1, 2], [1, 0, 0, 0]])
IMAGES = tuple(torch.rand(2, 1, 8, 8, generator=seeded(seed)) for seed in (2, 3))


@pytest.mark.parametrize(
    ("make", "output", "name", "value"),
    [
        (lambda m: m.ConfusionMatrix(4), (SCORES, CLASSES), "average", "recall"),
        (lambda m: m.MultiLabelConfusionMatrix(4), ((SCORES > 0.5).long(),) * 2, "normalized", True),
        (lambda m: m.CosineSimilarity(), (SCORES, VECTORS), "eps", 5),
        (lambda m: m.regression.PearsonCorrelation(), (SCORES[0], VECTORS[0]), "eps", 5),
        (lambda m: m.PSNR(1), IMAGES, "data_range", 255),
        (lambda m: m.SSIM(1), IMAGES, "c1", 0.5),
        (lambda m: m.SSIM(1), IMAGES, "c2", 0.5),
        (lambda m: m.HitRate(2), RELEVANCES, "ignore_zero_hits", False),
        (lambda m: m.NDCG([2]), RELEVANCES, "relevance_threshold", 2),
        (lambda m: m.NDCG([2]), RELEVANCES, "gain_function", "linear_rank"),
        (lambda m: m.Bleu(2), TEXTS, "weights", [0.25, 0.75]),
        (lambda m: m.Bleu(2, average="micro"), TEXTS, "weights", [1, 0]),
        (lambda m: m.VariableAccumulation(torch.add), torch.tensor(1.0), "accumulator", torch.tensor(7.0)),
    ],
)
def test_a_setting_takes_effect_as_in_ignite(make, output, name, value):
    def changed(metric):
        metric.update(output)
        setattr(metric, name, value)
        return computed(metric, output)

    assert_close(changed(make(metrics)), changed(make(ignite.metrics)), 1e-5)
    assert str(changed(make(metrics))) != str(computed(make(metrics), output, output))


@pytest.mark.parametrize(
    ("make", "output", "name", "before", "after"),
    [
        (metrics.HitRate, RELEVANCES, "top_k", [1], [3]),
        (metrics.CohenKappa, ([0, 1, 3], [0, 3, 2]), "weights", None, "linear"),
        (metrics.Bleu, TEXTS, "average", "macro", "micro"),
    ],
)
def test_a_setting_that_changes_the_terms_needs_a_reset(make, output, name, before, after):
    metric = make(**{name: before})
    metric.update(output)
    setattr(metric, name, after)
    with pytest.raises(RuntimeError, match=f"had samples when its {name} was changed.*until it is reset"):
        metric.compute()
    metric.reset()
    assert computed(metric, output) == computed(make(**{name: after}), output)


def test_nan_spoils_a_matrix_whose_average_was_set_later():
    matrix = metrics.ConfusionMatrix(2)
    matrix.average = "samples"
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert computed(matrix, ([[math.nan, 0], [0, 1]], [0, 1])).isnan().all()


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: metrics.ConfusionMatrix(2), "confusion_matrix"),
        (metrics.Average, "accumulator"),
        (metrics.GeometricAverage, "num_examples"),
        (metrics.Precision, "eps"),
        (metrics.ROC_AUC, "compute_fn"),
        (metrics.Bleu, "ngrams_order"),
        (lambda: metrics.SSIM(1), "data_range"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(make, name):
    with pytest.raises(AttributeError, match=f"{name} cannot change its result"):
        setattr(make(), name, 1)


def test_a_change_in_place_is_refused():
    with pytest.raises(RuntimeError, match="Inplace update"):
        metrics.ConfusionMatrix(2).confusion_matrix[0, 0] = 1


@pytest.mark.filterwarnings("error")
def test_a_subclass_may_have_attributes_of_those_names():
    class Counting(metrics.Average):
        def reset(self):
            super().reset()
            self.num_examples = 0

        def update(self, output):
            super().update(output)
            self.num_examples += 10

    class Smoothed(metrics.ConfusionMatrix):
        def reset(self):
            super().reset()
            self.confusion_matrix = torch.ones(2, 2)

    metric = Counting()
    assert (computed(metric, 1, 3), metric.num_examples) == (2, 20)
    with pytest.warns(UserWarning, match="Smoothed.confusion_matrix cannot change its result"):
        Smoothed(2)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: m.HitRate(top_k="a"),
        lambda m: m.HitRate(top_k=1.5),
        lambda m: m.SSIM(1, kernel_size=1.0),
        lambda m: m.SSIM(1, sigma=None),
        lambda m: m.SSIM(1, ndims="2"),
        lambda m: m.IoU(m.ConfusionMatrix(2), ignore_index="a"),
        lambda m: m.DiceCoefficient(m.ConfusionMatrix(2), ignore_index=1.0),
    ],
)
def test_a_mistake_raises_ignites_type_of_error(mistake):
    with pytest.raises(ValueError):
        mistake(ignite.metrics)
    with pytest.raises(ValueError) as ours:
        mistake(metrics)
    assert isinstance(ours.value, TypeError)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: computed(m.Accuracy(), BINARY, (SCORES, CLASSES)),
        lambda m: computed(m.Recall(), (SCORES, CLASSES), BINARY),
        lambda m: computed(m.Fbeta(1), (SCORES, CLASSES), BINARY),
        lambda m: computed(m.TopKCategoricalAccuracy(5), (SCORES, CLASSES)),
        lambda m: computed(m.MeanSquaredError(), (SCORES, CLASSES)),
    ],
)
def test_a_batch_that_does_not_fit_is_a_value_error_as_listed(mistake):
    with pytest.raises(RuntimeError):
        mistake(ignite.metrics)
    with pytest.raises(ValueError):
        mistake(metrics)


@pytest.mark.parametrize(
    ("kind", "output", "transform"),
    [
        (metrics.Accuracy, {"a": [1], "b": [1]}, lambda output: (output["a"], output["b"])),
        (metrics.Average, (1, 2), lambda output: output[0]),
    ],
)
def test_the_advice_on_output_transform_is_true(kind, output, transform):
    metric, engine = kind(output_transform=transform), Engine(lambda _, batch: batch)
    with pytest.raises((TypeError, ValueError), match=r"before update, or .* if the metric is attached"):
        metric.update(output)
    metric.attach(engine, "it")
    assert computed(metric, transform(output)) == engine.run([output]).metrics["it"] == 1


@pytest.mark.parametrize("alpha", [0.1, 0.3, 0.7, 1 / 3])
def test_rouges_f_is_rounded_once(alpha):
    assert computed(metrics.RougeN(1, alpha=0.3), ([[1, 2, 3]], [[[1, 2]]]))["Rouge-1-F"] == 20 / 23
    for length in range(3, 30):
        result = computed(metrics.RougeL(alpha=alpha), ([list(range(length))], [[[1, 2, -1]]]))
        assert result["Rouge-L-F"] == float(2 / (Fraction(alpha) * length + (1 - Fraction(alpha)) * 3))


@pytest.mark.parametrize(
    ("build", "instead"),
    [
        (lambda: metrics.ROC_AUC(thresholds=10**10), "None"),
        (lambda: metrics.PrecisionRecallCurve(thresholds=np.int64(10**12)), "None"),
        (lambda: metrics.ConfusionMatrix(100_000), "Precision"),
        (lambda: metrics.MultiLabelConfusionMatrix(10**10), "columns"),
        (lambda: metrics.CohenKappa(num_classes=10**10), "Leave it out"),
        (lambda: metrics.Bleu(10**10), "4"),
        (lambda: metrics.SSIM(1, kernel_size=10**10 + 1), "sigma"),
    ],
)
def test_a_table_that_cannot_fit_is_refused_when_built(build, instead):
    with pytest.raises(ValueError, match=rf"must be at most [\d,]+, got [\d,]+, .*{instead}"):
        build()


def test_large_sizes_that_fit_are_taken():
    metrics.ConfusionMatrix(21_843)
    assert computed(metrics.ROC_AUC(thresholds=10**6), ([0.5, 0.50001], [0, 1])) == 1
    assert set(computed(metrics.RougeN(10**10), TEXTS).values()) == {0}


def test_a_regression_metric_in_ignites_style(ranks):
    class SumOfErrors(_BaseRegression):
        @reinit__is_reduced
        def reset(self):
            self._total = 0.0

        def _update(self, output):
            y_pred, y = output
            assert y_pred.shape == y.shape == (2,)
            self._total += (y - y_pred).sum().item()

        @sync_all_reduce("_total")
        def compute(self):
            return self._total

    def job():
        metric = SumOfErrors()
        with pytest.raises(ValueError, match=r"\(N,\) or \(N, 1\)"):
            metric.update((SCORES, VECTORS))
        return computed(metric, (on_device([[1.0], [2.0]]), on_device([1.0, 3.0 + world().rank])))

    assert ranks.run(job) == [sum(range(ranks.size + 1))] * ranks.size
