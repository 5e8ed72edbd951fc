"""Ways in which ignite's metrics are used, beyond what it documents."""

import math

import ignite.metrics
import ignite.metrics.regression
import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from instep import metrics

from catalogue import seeded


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
