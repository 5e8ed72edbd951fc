"""What instep's own terms do for speed does not show in a user's."""

import math
from functools import cached_property

import pytest
import torch

from instep import metrics
from instep.metrics import exact
from instep.metrics.inputs import PairBatch, Pairs
from instep.metrics.statistics import Count, Histogram

from catalogue import seeded
from kernel_paths import with_kernels, without_kernels


def own_total(kind, statistic, *output):
    class Own(kind):
        def terms(self, batch):
            return {"own": statistic(batch)}

        def formula(self, total):
            return total.own

    (metric := Own()).update(output)
    return metric.compute()


def test_labels_keep_their_dtype():
    y_pred, y = torch.zeros(10_000, dtype=torch.int64), torch.ones(10_000, dtype=torch.int64)
    assert own_total(metrics.Accuracy, lambda b: Count(b.tensors[0] - b.tensors[1]), y_pred, y) == -10_000
    assert own_total(metrics.CohenKappa, lambda b: Count(b.predicted - b.target), y_pred, y) == -10_000


@pytest.mark.parametrize("classes", [10, 300])
def test_top_k_has_the_predicted_labels(classes):
    output = torch.eye(classes), torch.arange(classes)
    assert (
        own_total(metrics.TopKCategoricalAccuracy, lambda b: Count(b.predicted == b.target), *output)
        == classes
    )


def test_a_statistic_has_the_values_that_it_was_made_with():
    def histogram(batch):
        is_counted = batch.y > 0
        statistic = Histogram(batch.y.long(), 3, is_counted)
        is_counted.zero_()
        return statistic

    def products(batch):
        statistic = batch.sum_of_products(batch.y, batch.y_pred)
        batch.y_pred.zero_()
        return statistic

    output = torch.tensor([1.0, 1.0, 3.0]), torch.tensor([0.0, 1.0, 2.0])
    assert own_total(metrics.Metric, histogram, *output).tolist() == [0, 1, 1]
    assert own_total(metrics.Metric, products, *output) == 7


def test_nan_is_noted_before_a_users_terms_can_remove_it():
    output = torch.tensor([[math.nan], [1.0]], dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="NaN"):
        own_total(metrics.Metric, lambda b: Count(b.y_pred.nan_to_num_() > 0), *output)


def test_a_batch_may_have_its_own_targets():
    class Doubled(PairBatch):
        y = cached_property(lambda self: 2 * self.tensors[1].double())

    class Inputs(Pairs):
        def read(self, *tensors):
            return Doubled(*tensors)

    (metric := metrics.regression.MeanError()).inputs = Inputs()
    metric.update(([1.0], [3.0]))
    assert metric.compute() == 5


def test_row_sums_take_any_term_and_have_gradients():
    ones = torch.ones(40, 100, dtype=torch.float64)
    assert exact.sum_over_elements(lambda _: ones, ones).tolist() == [100] * 40
    assert ones.sum() == 4000
    assert exact.sum_over_elements(lambda x: x.view(-1).view(40, 5), ones[:, :5]).tolist() == [5] * 40
    exact.sum_each_sample(leaf := torch.ones(2, 71, requires_grad=True)).sum().backward()
    assert leaf.grad.eq(1).all()


@pytest.mark.parametrize("path", [with_kernels, without_kernels])
def test_true_is_one_whatever_its_byte(path):
    """PIL's masks have 255."""
    mask = torch.rand(4, 10_000, generator=seeded(0)) < 0.5
    odd = (255 * mask.byte()).view(torch.bool)

    def results(mask):
        outputs = {
            metrics.MeanSquaredError(): (torch.zeros(mask.shape), mask),
            metrics.Average(): mask,
            metrics.Accuracy(ignore_index=255): (torch.zeros(mask.shape, dtype=torch.int64), mask),
        }
        for metric, output in outputs.items():
            metric.update(output)
        return [torch.as_tensor(metric.compute()).tolist() for metric in outputs]

    with path():
        assert results(odd) == results(mask)


@pytest.mark.parametrize("shape", [(3, 50, 1500), (3, 400, 2), (3, 5, 120, 130)])
def test_sliced_scores(shape):
    scores = torch.randn(shape, generator=seeded(0)).round()[:, 1:]
    for each in scores, scores.transpose(1, -1):
        (metric := metrics.Accuracy()).update((each, each.argmax(1)))
        assert metric.compute() == 1
