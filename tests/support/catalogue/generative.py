"""Metrics of generated images, and kernel statistics of embeddings."""

import itertools
import math

import numpy as np
import torch
from scipy import linalg, special
from scipy.spatial import distance

from catalogue import Row, exact_mean, seeded


def features(samples=41, width=5, dtype=torch.float32):
    """The sizes of the samples differ, so that they are summed on several grids."""

    def draw(seed):
        values = torch.randn(samples, width, generator=seeded(seed), dtype=dtype)
        return values * (torch.arange(samples)[:, None] % 3 * 1.7 + 0.1)

    return lambda: (draw(31), draw(32) * 0.5 + 1)


def probabilities(samples=23, classes=7):
    return lambda: (2 * torch.randn(samples, classes, generator=seeded(33))).softmax(1)


def embeddings(samples=23, shape=(4, 125)):
    """They are wide, since a batch's work grows with the square of its samples."""
    x, noise = torch.randn(2, samples, *shape, generator=seeded(34))
    return x, x.square() + noise / 2


def frechet_distance(a, b):
    first, second = (np.atleast_2d(np.cov(each, rowvar=False)) for each in (a, b))
    gap = a.mean(0) - b.mean(0)
    return gap @ gap + np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)


def inception_score(p):
    return math.exp(exact_mean(special.rel_entr(p, p.mean(0)).sum(1)))


def kernel(x, y, variance):
    squares = distance.cdist(x.reshape(len(x), -1), y.reshape(len(y), -1), "sqeuclidean")
    return np.exp(-squares / 2 / (variance or np.median(squares)))


def hsic(x, y, sigma_x=0, sigma_y=0):
    """By its definition: means over distinct pairs, triples and quadruples of samples."""
    of_x, of_y = kernel(x, x, sigma_x**2), kernel(y, y, sigma_y**2)
    i, j, q, r = np.array([*itertools.permutations(range(len(x)), 4)]).T
    return max(exact_mean(of_x[i, j] * (of_y[i, j] + of_y[q, r] - 2 * of_y[i, q])), 0)


def squared_discrepancy(x, y, var=1.0):
    others = ~np.eye(len(x), dtype=bool)
    return kernel(x, x, var)[others].mean() + kernel(y, y, var)[others].mean() - 2 * kernel(x, y, var).mean()


class FirstColumns(torch.nn.Module):
    def forward(self, images):
        return images[:, :3]


WHOLE_SETS = {"takes_weights": False, "has_interval": False, "has_sample_results": False}

ROWS = [
    Row("FID", "", lambda m: m.FID(5), features(), frechet_distance, reads_values=True, **WHOLE_SETS),
    Row(
        "FID",
        "extractor",
        lambda m: m.FID(3, FirstColumns()),
        features(),
        lambda a, b: frechet_distance(a[:, :3], b[:, :3]),
        splits=False,
        reads_values=True,
        **WHOLE_SETS,
    ),
    Row("InceptionScore", "", lambda m: m.InceptionScore(7), probabilities(), inception_score),
    Row("HSIC", "median", lambda m: m.HSIC(), embeddings, hsic, splits=False, **WHOLE_SETS),
    Row(
        "HSIC",
        "sigmas",
        lambda m: m.HSIC(20, 30.0),
        embeddings,
        lambda x, y: hsic(x, y, 20, 30),
        splits=False,
        **WHOLE_SETS,
    ),
    Row(
        "MaximumMeanDiscrepancy",
        "",
        lambda m: m.MaximumMeanDiscrepancy(500),
        embeddings,
        lambda x, y: math.sqrt(squared_discrepancy(x, y, 500)),
        splits=False,
        **WHOLE_SETS,
    ),
]
