from functools import partial

import numpy as np
import torch
from scipy import stats
from scipy.spatial import distance
from sklearn import metrics as sk

from catalogue import Row, exact_mean, seeded


def correlated(*shape, dtype=torch.float32):
    """Values of both signs, and predictions that follow them."""
    y, noise = (torch.randn(41, *shape, generator=seeded(seed), dtype=dtype) for seed in (11, 12))
    return y + 0.5 * noise + 0.3, y


def tied():
    return tuple((column * 2).round() for column in correlated())


def even_count():
    return tuple(column[:40] for column in correlated())


def columns_of_float64():
    return correlated(1, dtype=torch.float64)


def row(name, reference, data=correlated, options="", splits=True, **arguments):
    def make(m):
        return getattr(m.regression, name)(**arguments)

    return Row(name, options, make, data, lambda p, y: reference(p.ravel(), y.ravel()), splits=splits)


def variation(name, options, reference, data=correlated, **arguments):
    return row(name, reference, data, options, splits=False, **arguments)


def against_the_mean(p, y):
    return abs(y - p) / abs(y - exact_mean(y))


def pearson(p, y):
    return stats.pearsonr(p, y).statistic


def spearman(p, y):
    return stats.spearmanr(p, y).statistic


def kendall(p, y, variant="b"):
    return stats.kendalltau(p, y, variant=variant).statistic


ROWS = [
    row("CanberraMetric", distance.canberra),
    row("FractionalAbsoluteError", lambda p, y: 2 * distance.canberra(p, y) / len(y)),
    row("GeometricMeanAbsoluteError", lambda p, y: stats.gmean(abs(y - p))),
    row("GeometricMeanRelativeAbsoluteError", lambda p, y: stats.gmean(against_the_mean(p, y))),
    row("KendallRankCorrelation", kendall, tied, "ties"),
    variation("KendallRankCorrelation", "no ties", kendall),
    variation("KendallRankCorrelation", "variant c", partial(kendall, variant="c"), tied, variant="c"),
    row("ManhattanDistance", distance.cityblock),
    row("MaximumAbsoluteError", distance.chebyshev),
    row("MeanAbsoluteRelativeError", lambda p, y: sk.mean_absolute_percentage_error(y, p)),
    row("MeanError", lambda p, y: exact_mean(y - p)),
    row("MeanNormalizedBias", lambda p, y: exact_mean((y - p) / y)),
    row("MedianAbsoluteError", sk.median_absolute_error),
    variation("MedianAbsoluteError", "even count", sk.median_absolute_error, even_count),
    row("MedianAbsolutePercentageError", lambda p, y: 100 * np.median(abs((y - p) / y))),
    row("MedianRelativeAbsoluteError", lambda p, y: np.median(against_the_mean(p, y))),
    row("PearsonCorrelation", pearson),
    variation("PearsonCorrelation", "float64 columns", pearson, columns_of_float64),
    variation("PearsonCorrelation", "eps", lambda p, y: np.cov(p, y, bias=True)[0, 1] / 5, eps=5.0),
    row("R2Score", lambda p, y: sk.r2_score(y, p)),
    variation("R2Score", "float64 columns", lambda p, y: sk.r2_score(y, p), columns_of_float64),
    row("SpearmanRankCorrelation", spearman, tied, "ties"),
    variation("SpearmanRankCorrelation", "no ties", spearman),
    row("WaveHedgesDistance", lambda p, y: np.sum(abs(y - p) / np.maximum(y, p))),
    Row(
        "RootMeanSquaredError",
        "rows",
        lambda m: m.RootMeanSquaredError(),
        partial(correlated, 3),
        lambda p, y: np.sqrt(3 * sk.mean_squared_error(y, p)),
    ),
    Row(
        "RootMeanSquaredError",
        "elements",
        lambda m: m.RootMeanSquaredError(divide_by="elements"),
        partial(correlated, 3),
        lambda p, y: np.sqrt(sk.mean_squared_error(y, p)),
        like_ignite=False,
        splits=False,
    ),
]
