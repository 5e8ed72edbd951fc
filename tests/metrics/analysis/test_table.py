"""Every row of the table goes through each wrapper that takes it. The plain metric gives the right bits."""

import warnings
from operator import itemgetter

import numpy as np
import pytest
import torch
from ignite.exceptions import NotComputableError
from torch.utils._pytree import tree_leaves, tree_map

from instep.distributed import world
from instep.metrics import Bootstrap, BySlice, Interval, Weighted

from catalogue import all_rows, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The whole vector is one sample.
ROWS = [row for row in all_rows() if row.takes_slices and str(row) != "Average-one vector"]
WITHOUT_ROWS = {"VariableAccumulation-whole numbers", "Loss-mean"}
WITHOUT_WEIGHTS = {
    "EpochMetric",
    "KendallRankCorrelation",
    "MaximumAbsoluteError",
    "MedianAbsolutePercentageError",
    "MedianRelativeAbsoluteError",
    "SpearmanRankCorrelation",
}
WITHOUT_INTERVAL = {"RocCurve", "PrecisionRecallCurve"}
SUMS = {"CanberraMetric", "ManhattanDistance", "WaveHedgesDistance"}


def takes_weights(row):
    is_smoothed = row.name == "Bleu" and row.build().average == "micro"
    return row.takes_weights and not (str(row) in WITHOUT_ROWS or row.name in WITHOUT_WEIGHTS or is_smoothed)


def has_interval(row):
    return row.has_interval and not (str(row) in WITHOUT_ROWS or row.name in WITHOUT_INTERVAL)


def rows_where(condition):
    return pytest.mark.parametrize("row", [row for row in ROWS if condition(row)], ids=str)


class Data:
    """A row's samples, with columns after them."""

    def __init__(self, row):
        data = row.data()
        self.inputs = data if isinstance(data, tuple) else (data,)
        self.size = len(self.inputs[0])
        self.weight, self.site, self.number = range(len(self.inputs), len(self.inputs) + 3)
        self.weights = np.random.RandomState(1).randint(4, size=self.size)
        self.sites = ["north" if i % 3 else "south" for i in range(self.size - 1)] + ["east"]

    def plain(self, indices):
        taken = [
            [each[i] for i in indices] if isinstance(each, list) else each[list(indices)]
            for each in self.inputs
        ]
        return tuple(taken) if len(taken) > 1 else taken[0]

    def with_columns(self, indices=None, unit=1):
        indices = list(range(self.size) if indices is None else indices)
        inputs = self.plain(indices)
        columns = torch.tensor(self.weights[indices]) * unit, [self.sites[i] for i in indices], indices
        return (*(inputs if isinstance(inputs, tuple) else [inputs]), *columns)


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def plain_or_none(row, output):
    try:
        return computed(row.build(), output)
    except NotComputableError:
        return None


def build(row, data):
    metric = row.build()
    # A pair is found among columns that no wrapper reads. A lone input has to be picked out.
    if len(data.inputs) == 1:
        metric._output_transform = itemgetter(0)
    return metric


def assert_same(result, expected):
    assert_close(result, expected, 0, typed=True)
    for got, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        assert getattr(got, "dtype", None) == getattr(wanted, "dtype", None)


@pytest.mark.slow
@rows_where(lambda row: True)
def test_each_slice_has_the_bits_of_its_samples_alone(row):
    data = Data(row)
    result = computed(BySlice(build(row, data), data.site), data.with_columns())
    assert list(result) == ["east", "north", "south"]
    for site in result:
        alone = row.build()
        try:
            expected = computed(alone, data.plain([i for i in range(data.size) if data.sites[i] == site]))
        except NotComputableError:
            assert all(np.isnan(np.asarray(leaf)).all() for leaf in tree_leaves(result[site]))
            assert result.num_samples[site] == (alone.num_samples or 0)
        else:
            assert_same(result[site], expected)
            assert result.num_samples[site] == alone.num_samples


@pytest.mark.slow
@rows_where(takes_weights)
def test_whole_weights_give_the_bits_of_repeated_samples(row):
    data = Data(row)
    repeated = computed(row.build(), data.plain(np.arange(data.size).repeat(data.weights)))
    assert_same(computed(Weighted(build(row, data), data.weight), data.with_columns()), repeated)


@pytest.mark.slow
@rows_where(takes_weights)
@pytest.mark.parametrize("unit", [2.0**-3, 2.0**-100, 2.0**100], ids=["eighths", "tiny", "huge"])
def test_the_unit_of_the_weights_scales_totals_and_nothing_else(row, unit):
    data = Data(row)
    expected = computed(row.build(), data.plain(np.arange(data.size).repeat(data.weights)))
    if isinstance(expected, torch.Tensor) and not expected.is_floating_point():
        expected = expected.double() * unit
    elif row.name in SUMS:
        expected *= unit
    result = computed(Weighted(build(row, data), data.weight), data.with_columns(unit=unit))
    assert_close(result, expected, 0)


@rows_where(lambda row: not takes_weights(row))
def test_weighted_refuses_the_others_by_name(row):
    data = Data(row)
    with pytest.raises(TypeError, match=row.name):
        Weighted(build(row, data), data.weight).update(data.with_columns())


@pytest.mark.slow
@rows_where(has_interval)
def test_an_interval_lies_between_the_results_of_resamples(row):
    """Clusters of one are drawn in the order of their keys, so the resamples can be made here too."""
    data, generator = Data(row), np.random.default_rng(5)
    metric = Bootstrap(build(row, data), resamples=5, confidence=0.5, seed=5, cluster=data.number)
    intervals = tree_leaves(computed(metric, data.with_columns()))
    resamples = [np.sort(generator.random(data.size) * data.size).astype(int) for _ in range(5)]
    resampled = zip(
        *(tree_leaves(computed(row.build(), data.plain(each))) for each in resamples), strict=True
    )
    values = tree_leaves(computed(row.build(), row.data()))
    for interval, value, results in zip(intervals, values, resampled, strict=True):
        assert_close(interval.value, value, 0)
        assert_close(
            [interval.low, interval.high], list(np.nanquantile(np.array(results, float), [0.25, 0.75], 0)), 0
        )


@rows_where(lambda row: not has_interval(row))
def test_bootstrap_refuses_the_others_by_name(row):
    data = Data(row)
    with pytest.raises(TypeError, match=row.name):
        Bootstrap(build(row, data)).update(data.with_columns())


@pytest.mark.slow
@rows_where(
    lambda row: row.has_sample_results and row.name not in (*WITHOUT_INTERVAL, "VariableAccumulation")
)
def test_per_sample_gives_what_each_sample_gives_alone(row):
    data = Data(row)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = [plain_or_none(row, data.plain([i])) for i in range(9)]
    columns = row.build().per_sample(data.plain(range(9)))
    for index, wanted in enumerate(expected):
        result = tree_map(lambda column, index=index: column[index], columns)
        if wanted is None:
            assert all(leaf.isnan().all() for leaf in tree_leaves(result))
        else:
            assert_close(result, wanted, 0)
    assert all(column.dtype == torch.float64 and len(column) == 9 for column in tree_leaves(columns))


def wrapped(row, data):
    """Each wrapper that takes it, and all of them nested."""
    yield BySlice(build(row, data), data.site)
    nested = build(row, data)
    if takes_weights(row):
        yield (nested := Weighted(nested, data.weight))
    if has_interval(row):
        yield Bootstrap(build(row, data), resamples=4)
        yield BySlice(Bootstrap(nested, resamples=4), data.site)


@pytest.mark.slow
@rows_where(lambda row: row.splits)
def test_same_bits_everywhere(row, ranks):
    data = Data(row)
    expected = [computed(metric, data.with_columns(unit=0.3)) for metric in wrapped(row, data)]

    def job():
        # The last of several ranks has one sample, and a slice to itself.
        rank, sharing = world().rank, max(world().size - 1, 1)
        own = [*range(data.size - 1)][::-1][rank::sharing] if rank < sharing else []
        own += [data.size - 1] * (rank == world().size - 1)
        metrics = list(wrapped(row, data))
        for start in range(0, len(own), 8):
            batch = data.with_columns(own[start : start + 8], unit=0.3)
            for metric in metrics:
                metric.update(tuple(x.to(world().device) if torch.is_tensor(x) else x for x in batch))
        return [metric.compute() for metric in metrics]

    for results in ranks.run(job):
        assert_close(spelled(results), spelled(expected), 0, typed=True)


def spelled(result):
    if isinstance(result, Interval):
        return vars(result)
    if isinstance(result, dict):
        return {key: spelled(each) for key, each in result.items()}
    return list(map(spelled, result)) if isinstance(result, list) else result
