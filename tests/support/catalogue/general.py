import numpy as np
import torch
from scipy import stats
from sklearn import metrics as sk

from catalogue import Row, exact_mean, seeded


def values(*shape):
    return lambda: torch.rand(41, *shape, generator=seeded(7)) * 5 + 0.5


def whole_numbers():
    return torch.randint(-9, 10, (41, 3), generator=seeded(8))


def scores_and_labels():
    return torch.randn(41, 4, generator=seeded(9)), torch.randint(4, (41,), generator=seeded(10))


def columns():
    return tuple(torch.randn(41, 1, generator=seeded(seed)) for seed in (11, 12))


def exact_means(x):
    return np.apply_along_axis(exact_mean, 0, x)


def cross_entropy(scores, y):
    return torch.nn.functional.cross_entropy(torch.as_tensor(scores).double(), torch.as_tensor(y)).item()


def median_error(y_pred, y):
    return (y.double() - y_pred.double()).abs().median().item()


ROWS = [
    Row("Average", "vectors", lambda m: m.Average(), values(3), exact_means),
    Row("Average", "matrices", lambda m: m.Average(), values(2, 3), exact_means, splits=False),
    Row("Average", "one vector", lambda m: m.Average(), values(), lambda x: x, splits=False),
    Row("GeometricAverage", "vectors", lambda m: m.GeometricAverage(), values(3), stats.gmean),
    Row(
        "GeometricAverage",
        "column",
        lambda m: m.GeometricAverage(),
        values(1),
        lambda x: stats.gmean(x[:, 0]),
        splits=False,
    ),
    Row(
        "VariableAccumulation",
        "whole numbers",
        lambda m: m.VariableAccumulation(lambda total, x: total + (x * x).sum(0)),
        whole_numbers,
        lambda x: ((x * x).sum(0), len(x)),
    ),
    Row("EpochMetric", "scores", lambda m: m.EpochMetric(cross_entropy), scores_and_labels, cross_entropy),
    Row(
        "EpochMetric",
        "columns",
        lambda m: m.EpochMetric(median_error, check_compute_fn=False),
        columns,
        lambda p, y: sk.median_absolute_error(y, p),
        splits=False,
    ),
]
