"""Ranks, inversions and medians, against their definitions."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from instep.metrics import regression
from instep.metrics.regression.medians import median
from instep.metrics.regression.sorting import inversions, order_and_ties


@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 33, 100, 1025, 1500])
@pytest.mark.parametrize("levels", [1, 3, math.inf])
def test_inversions(count, levels):
    places = np.random.default_rng(count).integers(min(levels, count), size=count)
    assert inversions(places) == np.triu(places[:, None] > places).sum()


def test_inversions_beyond_32_bits():
    assert inversions(np.arange(100_001)[::-1]) == math.comb(100_001, 2)


@pytest.mark.parametrize("count", [9, 1024, 5003])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_order_and_ties(count, dtype):
    values = np.random.default_rng(count).normal(size=count).astype(dtype)
    tiny = np.finfo(dtype).smallest_subnormal
    values[:7] = [0.0, -0.0, math.inf, -math.inf, tiny, -tiny, 0.0]
    order, ties = order_and_ties(values.astype(np.float64))
    assert sorted(order) == list(range(count))
    assert values[order].tolist() == sorted(values.tolist())
    assert ties.tolist() == np.unique(values, return_counts=True)[1].tolist()


def test_spearman_where_the_squared_ranks_overflow_int64():
    metric, values = regression.SpearmanRankCorrelation(), torch.arange(3_100_000.0)
    metric.update((values, values.roll(len(values) // 2)))
    n = len(values)
    assert metric.compute() == float(1 - Fraction(6 * n * (n // 2) ** 2, n * (n * n - 1)))


@pytest.mark.parametrize("count", [1, 2, 1000, 1001])
def test_the_median_of_unsorted_values(count):
    generator = np.random.default_rng(count)
    values, weights = generator.random(count), generator.integers(1, 4, count)
    assert median(torch.from_numpy(values)) == np.median(values)
    assert median(torch.from_numpy(values), weights.astype(float)) == np.median(values.repeat(weights))
    values[0] = math.nan
    assert math.isnan(median(torch.from_numpy(values)))
