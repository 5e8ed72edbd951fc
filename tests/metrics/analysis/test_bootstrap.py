import dataclasses
import math
from operator import itemgetter

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from scipy import stats

import instep.metrics as m
from instep.metrics import Bootstrap, BySlice, Interval, Weighted
from instep.metrics.analysis.collecting import by_rows
from instep.metrics.regression import MeanError

from catalogue import seeded


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def errors(values, *columns):
    return np.zeros(len(values)), values, *columns


def times_covered(truth, interval_for, trials=1000):
    """In 100. With 1,000 trials, chance moves that by about 0.7."""
    generator = np.random.default_rng(0)
    intervals = (interval_for(generator) for _ in range(trials))
    return 100 * sum(each.low <= truth <= each.high for each in intervals) / trials


@pytest.mark.slow
def test_it_covers_a_true_accuracy_about_95_times_in_100():
    def interval(generator):
        return computed(Bootstrap(m.Accuracy(), 400), (generator.random(200) < 0.7, np.ones(200, bool)))

    assert 92 <= times_covered(0.7, interval) <= 98


@pytest.mark.slow
def test_clusters_cover_the_truth_where_their_samples_would_not():
    def interval(generator, **options):
        values = generator.normal(size=100).repeat(5) + generator.normal(size=500) / 2
        return computed(Bootstrap(MeanError(), 400, **options), errors(values, np.arange(500) // 5))

    assert 92 <= times_covered(0, lambda generator: interval(generator, cluster=2)) <= 98
    assert times_covered(0, interval, trials=100) < 80


@pytest.mark.parametrize("digits", [0, 9], ids=["few kinds of sample", "all different"])
def test_it_agrees_with_scipy_as_far_as_chance_allows(digits):
    values = np.random.default_rng(0).exponential(size=400).round(digits)
    ours = computed(Bootstrap(MeanError(), 4000, 0.9), errors(values))
    theirs = stats.bootstrap(
        [values], np.mean, n_resamples=40_000, confidence_level=0.9, method="percentile", rng=0
    )
    # The bounds of 4,000 resamples vary by a thirtieth of a standard error.
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval, abs=theirs.standard_error / 10)
    assert ours.value == math.fsum(values) / 400


def test_the_draws_stay_as_they_are():
    """The same number in every release. These are results of this code, which the tests above vouch for."""
    values = np.arange(64.0)
    outputs = errors(values), errors(values % 2), errors(values, [f"case {i // 2}" for i in range(64)])
    results = [
        computed(Bootstrap(MeanError(), 41, 0.5, cluster=2 if len(each) > 2 else None), each)
        for each in outputs
    ]
    assert [(each.low, each.high) for each in results] == [
        (30.09375, 33.09375),
        (0.4375, 0.546875),
        (29.25, 34.375),
    ]


def test_a_difference_is_paired():
    y, noise = torch.randn(2, 100, generator=seeded(1), dtype=torch.float64)
    a, b = MeanError(itemgetter("a", "y")), MeanError(itemgetter("b", "y"))
    output = {"a": noise.round(), "b": noise.round() + 1, "y": y.round()}
    assert computed(Bootstrap(a - b), output).low == pytest.approx(1, abs=1e-15)
    assert computed(Bootstrap(a - a), output) == Interval(0, 0, 0)
    alone = computed(Bootstrap(a), output)
    assert alone.high - alone.low > 0.3


def test_the_seed_changes_the_bounds_and_global_generators_do_not():
    output = errors(np.arange(50.0) ** 2)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (computed(Bootstrap(MeanError(), 50, seed=seed), output) for seed in (1, 1, 2))
    assert first == again
    assert (first.value, first.low != other.low) == (other.value, True)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()


def test_a_slice_has_the_interval_of_its_samples_alone():
    values, sites = np.arange(90.0) ** 2, ["a", "b", "c"] * 30
    result = computed(BySlice(Bootstrap(MeanError(), 50), 2), errors(values, sites))
    assert result == {
        site: computed(Bootstrap(MeanError(), 50), errors(values[i::3])) for i, site in enumerate("abc")
    }


def test_a_gap_between_slices_has_an_interval():
    by_site = BySlice(MeanError(), 2)
    output = errors(np.array([1.0, 4.0] * 30), ["a", "b"] * 30)
    assert computed(Bootstrap(by_site["b"] - by_site["a"], 50), output) == Interval(3, 3, 3)
    result = computed(Bootstrap(by_site, 50), output)
    assert (result, result.num_samples) == (
        {"a": Interval(1, 1, 1), "b": Interval(4, 4, 4)},
        {"a": 30, "b": 30},
    )


@pytest.mark.parametrize("cluster", [None, 3])
def test_samples_without_weight_are_not_drawn(cluster):
    values, weights, ids = np.arange(60.0), np.arange(60) % 3 / 3, np.arange(60)
    kept = weights > 0
    make = lambda: Bootstrap(Weighted(MeanError(), 2), 50, cluster=cluster)  # noqa: E731
    expected = computed(make(), errors(values[kept], weights[kept], ids[kept]))
    assert computed(make(), errors(values, weights, ids)) == expected
    assert (
        computed(Weighted(Bootstrap(MeanError(), 50, cluster=cluster), 2), errors(values, weights, ids))
        == expected
    )


@pytest.mark.filterwarnings("error")
def test_under_twenty_clusters_or_samples_it_warns():
    values = np.arange(380.0)
    assert computed(Bootstrap(MeanError(), 20, cluster=2), errors(values, np.arange(380) % 20)).value == 189.5
    with pytest.warns(RuntimeWarning, match="fewer than 20 clusters"):
        computed(Bootstrap(MeanError(), 20, cluster=2), errors(values, np.arange(380) % 19))
    with pytest.warns(RuntimeWarning, match="In the slice True, Bootstrap has fewer than 20 samples"):
        computed(BySlice(Bootstrap(MeanError(), 20), 2), errors(values, values < 19))
    with pytest.warns(RuntimeWarning, match="fewer than 20 samples in some slices"):
        computed(Bootstrap(BySlice(MeanError(), 2), 20), errors(values, values < 19))
    with pytest.warns(RuntimeWarning, match="fewer than 20 samples"):
        computed(Bootstrap(m.Accuracy(ignore_index=0), 20), (values < 19, values < 19))


def test_a_warning_that_only_resamples_get_is_passed_on():
    with pytest.warns(RuntimeWarning, match="resamples, AveragePrecision has no positive targets"):
        computed(Bootstrap(m.AveragePrecision(), 50), (-np.arange(90.0), np.arange(90) < 1))


def test_it_warns_where_repeated_samples_shift_the_interval():
    y = torch.eye(40)[torch.arange(240) % 40]
    output = torch.randn(240, 40, generator=seeded(0)) + 2 * y, y
    with pytest.warns(RuntimeWarning) as caught:
        interval = computed(Bootstrap(m.AveragePrecision(), 100), output)
    assert any("the interval is shifted" in str(each.message) for each in caught)
    assert interval.value - interval.low < (interval.high - interval.value) / 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("resamples", [2, 10, 200])
def test_a_bound_a_few_values_or_rounding_is_no_shift(resamples):
    values, ones = torch.rand(30, dtype=torch.float64, generator=seeded(0)), torch.ones(30)
    tenth = MeanError() * 0.1
    for metric, output in (
        (m.Accuracy(), (ones, ones)),
        (m.Accuracy(), (torch.arange(30) > 0, ones)),
        (m.regression.MaximumAbsoluteError(), errors(values)),
        (tenth + tenth + tenth - 3 * tenth, errors(values)),
    ):
        computed(Bootstrap(metric, resamples), output)


def test_arithmetic_belongs_inside():
    for misuse in (lambda each: 100 * each, lambda each: m.Accuracy() - each, abs):
        with pytest.raises(TypeError, match=r"Put that inside: Bootstrap\(a - b\)"):
            misuse(Bootstrap(m.Accuracy()))


def test_resamples_without_a_result_are_left_out_with_a_warning():
    with pytest.warns(RuntimeWarning, match="no result for some resamples") as caught:
        result = computed(Bootstrap(m.ROC_AUC(), 100), (np.arange(30.0), np.arange(30) == 29))
    assert result == Interval(1, 1, 1)
    assert [str(each.message) for each in caught[:-1]] == [
        "In some of Bootstrap's resamples, ROC_AUC has no positive targets"
    ]


def test_nan_and_infinity():
    with pytest.warns(RuntimeWarning, match="samples with NaN") as caught:
        result = computed(Bootstrap(MeanError(), 50), errors(np.array([math.nan] + [1.0] * 30)))
    assert (np.isnan(dataclasses.astuple(result)).all(), len(caught)) == (True, 1)
    assert computed(Bootstrap(MeanError(), 50), errors(np.array([math.inf] + [1.0] * 30))) == Interval(
        math.inf, 1, math.inf
    )


def test_no_samples_is_no_result():
    with pytest.raises(NotComputableError):
        Bootstrap(m.Accuracy()).compute()


def test_it_keeps_terms_and_not_inputs():
    def bytes_kept(pixels):
        metric = Bootstrap(m.mIoU(m.ConfusionMatrix(3)))
        metric.update(
            (
                torch.randn(20, 3, pixels, generator=seeded(2)),
                torch.randint(3, (20, pixels), generator=seeded(3)),
            )
        )
        return sum(
            each.nbytes
            for each in torch.utils._pytree.tree_leaves(metric.state_dict())
            if torch.is_tensor(each)
        )

    assert bytes_kept(500) == bytes_kept(50_000) < 20 * 9 * 32


def test_it_keeps_no_more_than_its_limit(monkeypatch):
    monkeypatch.setattr(by_rows, "MOST_BYTES", 1 << 20)
    values = np.arange(40_000.0)
    with pytest.raises(ValueError, match=r"Bootstrap keeps at most .* GiB of the terms of MeanError"):
        computed(Bootstrap(MeanError(), 2), errors(values))
    assert (
        computed(Bootstrap(MeanError(), 2, cluster=2), errors(values, np.arange(40_000) % 20)).value
        == 19_999.5
    )


def test_too_many_results_are_refused_also_inside_a_slice():
    output = torch.eye(400)[:20], torch.arange(20), [0] * 20
    with pytest.raises(ValueError, match="at most 134,217,728 numbers"):
        computed(BySlice(Bootstrap(m.ConfusionMatrix(400)), 2), output)


def test_a_function_may_make_a_number_of_a_curve_but_not_a_curve():
    output = np.arange(40.0), np.arange(40) % 2
    assert computed(Bootstrap(m.RocCurve()[1].max(), 20), output) == Interval(1, 1, 1)
    with pytest.raises(TypeError, match="results of one shape"):
        computed(Bootstrap(m.RocCurve()[1], 20), output)
    with pytest.raises(TypeError, match="needs numbers"):
        computed(Bootstrap(m.MetricsLambda(str, m.ROC_AUC()), 20), output)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resamples": 1}, "at least 2"),
        ({"confidence": 95}, "below 1"),
        ({"confidence": 0}, "above 0"),
        ({"seed": -1}, "at least 0"),
        ({"cluster": 1.5}, "cluster must be a key"),
        ({"metric": m.ClassificationReport()}, "cannot take ClassificationReport"),
        ({"metric": BySlice(Bootstrap(m.Accuracy()), 2)}, "another Bootstrap"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Bootstrap(**{"metric": m.Accuracy()} | options)


def test_attached_it_writes_plain_numbers():
    engine = Engine(lambda engine, batch: batch)
    Bootstrap(MeanError(), 20).attach(engine, "error")
    Bootstrap(m.MetricGroup({"a": MeanError()}), 20).attach(engine, "group")
    BySlice(Bootstrap(MeanError(), 20), 2).attach(engine, "site")
    metrics = engine.run([errors(np.ones(20), ["x"] * 20)]).metrics
    numbers = {
        f"{name}{end}": 1.0 for name in ("error", "group/a", "site/x") for end in ("", "/low", "/high")
    }
    assert metrics == numbers | {"group": {"a": Interval(1, 1, 1)}, "site": {"x": Interval(1, 1, 1)}}


def test_an_interval_is_frozen_and_its_float_is_its_value():
    interval = Interval(0.5, 0.25, 0.75)
    assert float(interval) == 0.5
    with pytest.raises(dataclasses.FrozenInstanceError):
        interval.low = 0
