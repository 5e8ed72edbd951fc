"""Zeros, infinities, constants, ties and wrong shapes."""

import math
import sys
import warnings
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from instep import metrics
from instep.metrics import regression

from catalogue import seeded

SCALAR = [getattr(regression, name) for name in regression.__all__]
ELEMENTWISE = [metrics.MeanAbsoluteError, metrics.MeanSquaredError, metrics.RootMeanSquaredError]
inf, nan, LARGEST = math.inf, math.nan, sys.float_info.max


def computed(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


@pytest.mark.parametrize("kind", SCALAR + ELEMENTWISE)
def test_nan_on_either_side_gives_nan_and_a_warning(kind):
    for pair in (([1, nan, 3], [1, 2, 4]), ([1, 2, 4], [1, nan, 3])):
        with pytest.warns(RuntimeWarning, match="samples with NaN: 1 on rank 0"):
            assert math.isnan(computed(kind(), *pair))


@pytest.mark.parametrize("kind", SCALAR + ELEMENTWISE)
def test_no_formula_raises_at_the_ends_of_float64(kind):
    extremes = [[inf, 1], [-inf, inf], [LARGEST, LARGEST], [1e154, -1e154], [5e-324, 1e-323], [1, 2]]
    for a, b in combinations(extremes, 2):
        with warnings.catch_warnings():
            warnings.filterwarnings("error")
            warnings.filterwarnings("ignore", ".* was given (pairs|values too)")
            assert type(computed(kind(), a, b)) is type(computed(kind(), b, a)) is float


@pytest.mark.parametrize(
    ("name", "y_pred", "y", "expected"),
    [
        ("CanberraMetric", [0, 1e-20], [0, 0], 1.0),
        ("GeometricMeanAbsoluteError", [1, 2], [1, 5], 0.0),
        ("GeometricMeanRelativeAbsoluteError", [0, 0, 0], [1, 2, 3], inf),
        ("KendallRankCorrelation", [1, 1, 1], [1, 2, 3], nan),
        ("KendallRankCorrelation", [-0.0, 0.0, inf], [1, 1, 0], -1.0),
        ("MedianAbsoluteError", [inf, 0, 0], [1, 2, 3], 3.0),
        ("MedianAbsolutePercentageError", [0, 0, 1], [0, 0, 2], 0.0),
        ("MedianRelativeAbsoluteError", [2**53 - 2] * 2, [2**53 - 2, 2**53 - 1], 1.0),
        ("PearsonCorrelation", [0.1, 0.1, 0.1], [1, 2, 3], 0.0),
        ("PearsonCorrelation", [0.1, 0.7], [0.9, 0.3], -1.0),
        ("PearsonCorrelation", [inf, 1], [1, 2], nan),
        ("R2Score", [1, 2, 3], [0.1, 0.1, 0.1], -inf),
        ("R2Score", [1, 1], [1, 1], nan),
        ("R2Score", [inf, 1], [1, 2], -inf),
        ("SpearmanRankCorrelation", [1], [2], nan),
        ("WaveHedgesDistance", [0, 1], [0, 2], 0.5),
    ],
)
def test_degenerate_input(name, y_pred, y, expected):
    assert repr(computed(getattr(regression, name)(), y_pred, y)) == repr(expected)


def test_wave_hedges_warns_of_a_maximum_of_zero():
    with pytest.warns(RuntimeWarning, match="pairs whose maximum is 0.*: 2 on rank 0"):
        assert computed(regression.WaveHedgesDistance(), [-1, -1], [0.0, -0.0]) == inf


def test_relative_error_refuses_a_target_of_zero():
    with pytest.raises(ValueError, match="targets of 0"):
        computed(regression.MeanAbsoluteRelativeError(), [1, 1], [0, 1])


def test_pearson_without_eps_takes_tiny_values():
    y_pred, y = torch.tensor([[1, 2, 3, 4], [1, 3, 2, 4]]) * 2.0**-100
    assert computed(regression.PearsonCorrelation(eps=0), y_pred, y) == 0.8


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 20)), max_size=40))
def test_rank_correlations_with_ties(pairs):
    a, b = map(list, zip((0, 1), (1, 0), *pairs, strict=True))
    for metric, expected in [
        (regression.SpearmanRankCorrelation(), stats.spearmanr(a, b)),
        (regression.KendallRankCorrelation("b"), stats.kendalltau(a, b, variant="b")),
        (regression.KendallRankCorrelation("c"), stats.kendalltau(a, b, variant="c")),
    ]:
        assert computed(metric, a, b) == pytest.approx(expected.statistic, abs=1e-12)


def test_kendall_of_more_pairs_than_could_be_listed():
    y, noise = torch.randn(2, 200_000, generator=seeded(0))
    expected = stats.kendalltau(y + noise, y).statistic
    assert computed(regression.KendallRankCorrelation(), y + noise, y) == pytest.approx(expected, abs=1e-12)


def test_a_group_gives_what_its_members_give_alone():
    y_pred, y = torch.randn(2, 50, generator=seeded(0))
    kinds = {kind.__name__: kind for kind in SCALAR + ELEMENTWISE}
    group = metrics.MetricGroup({name: kind() for name, kind in kinds.items()})
    assert computed(group, y_pred, y) == {name: computed(kind(), y_pred, y) for name, kind in kinds.items()}


@pytest.mark.parametrize("kind", [kind for kind in SCALAR if not kind.__name__.startswith("Median")])
def test_several_numbers_for_a_sample_are_refused_even_in_a_group(kind):
    for metric in (kind(), metrics.MetricGroup({"mse": metrics.MeanSquaredError(), "other": kind()})):
        with pytest.raises(ValueError, match=r"shape \(N,\) or \(N, 1\), got \(3, 2\)"):
            metric.update((torch.ones(3, 2), torch.ones(3, 2)))


def test_bad_arguments():
    with pytest.raises(ValueError, match="variant must be one of 'b', 'c', got 'a'"):
        regression.KendallRankCorrelation("a")
    with pytest.raises(ValueError, match="eps must be at least 0, got -1"):
        regression.PearsonCorrelation(-1)
    with pytest.raises(ValueError, match="eps must be finite, got inf"):
        regression.PearsonCorrelation(inf)
    with pytest.raises(ValueError, match="divide_by must be one of"):
        metrics.RootMeanSquaredError(divide_by="columns")
