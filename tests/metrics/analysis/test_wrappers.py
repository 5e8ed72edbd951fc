"""Wrappers are metrics: they attach, nest, join groups, save their state and serve users' own metrics."""

import copy
import gc
import math
import pickle
import weakref
from operator import itemgetter
from pathlib import Path

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine
from torch.nn.functional import l1_loss

import instep.metrics as m
from instep.distributed import local, world
from instep.metrics import Bootstrap, BySlice, Weighted
from instep.metrics.statistics import Count, Histogram, Max, Min, Samples, Sum
from instep.testing import check_metric

from catalogue import seeded
from helpers import error_of, exchanges_so_far, mine

N = 48
OUTPUT = {
    "y_pred": torch.randn(N, generator=seeded(1)),
    "other": torch.randn(N, generator=seeded(2)),
    "y": torch.randint(2, (N,), generator=seeded(3)).float(),
    "weight": torch.rand(N, generator=seeded(4)) * (torch.arange(N) % 11 != 0),
    "site": ["north", "south"] * (N // 2),
    "is_old": torch.arange(N) % 3 == 0,
    "patient": [f"case {i % 23}" for i in range(N)],
}


class Everything(m.Metric):
    terms_are_per_sample = True

    def terms(self, batch):
        is_high = batch.error > 0
        return {
            "sides": Count(torch.stack([is_high, ~is_high], 1)),
            "table": Histogram(batch.y.long() * 2 + is_high, (2, 2)),
            "errors": Sum(batch.error, batch.y),
            "most": Max(batch.error),
            "least": Min(torch.stack([batch.error, batch.y_pred], 1)),
        }

    def formula(self, total):
        shares = {"sides": total.sides.double() / total.count, "table": total.table.double() / total.count}
        return {**shares, "mean": total.errors / total.count, "most": total.most, "least": total.least}


class Undeclared(m.Metric):
    def terms(self, batch):
        return {"errors": Sum(batch.error[batch.error > 0])}

    def formula(self, total):
        return total.errors / total.count


def mae(key="y_pred"):
    return m.MeanAbsoluteError(itemgetter(key, "y"))


WRAPPED = {
    "weighted": lambda: Weighted(m.ROC_AUC(), "weight"),
    "slices": lambda: BySlice(Everything(), "site"),
    "slices of copies": lambda: BySlice(
        BySlice(m.MetricGroup({"a": Undeclared(), "b": mae()}), "is_old"), "site"
    ),
    "paired": lambda: Bootstrap(mae() - Weighted(mae("other"), "weight"), 8),
    "clusters": lambda: Bootstrap(BySlice(Everything(), "site"), 8, cluster="patient"),
    "all": lambda: BySlice(Bootstrap(Weighted(Everything(), "weight"), 8), "site"),
    "in a group": lambda: m.MetricGroup({"a": mae(), "b": Weighted(Bootstrap(m.ROC_AUC(), 8), "weight")}),
}
EACH_WRAPPED = pytest.mark.parametrize("make", WRAPPED.values(), ids=WRAPPED)
pytestmark = pytest.mark.filterwarnings("ignore:.*Bootstrap has:RuntimeWarning")


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def part(rows):
    return {key: column[rows] for key, column in OUTPUT.items()}


def in_full(result):
    with torch._tensor_str.printoptions(precision=17):
        return repr(result)


def attached(metric, *outputs):
    engine = Engine(lambda engine, batch: batch)
    metric.attach(engine, "it")
    return engine.run(outputs).metrics


@EACH_WRAPPED
def test_the_contract_of_a_metric(make, ranks):
    assert check_metric(make, OUTPUT, ranks=ranks) is not None


@EACH_WRAPPED
def test_merging_copying_and_pickling(make):
    first, second = make(), make()
    first.update(part(slice(20)))
    second.update(part(slice(20, 30)))
    before = in_full(first.compute())
    for duplicate in (copy.copy, copy.deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))):
        both = duplicate(first).merge(second)
        assert in_full(computed(both, part(slice(30, N)))) == in_full(computed(make(), OUTPUT))
    assert in_full(first.compute()) == before


@pytest.mark.parametrize("name", WRAPPED)
def test_states_of_version_1_load(name):
    """Each was saved after the first 20 samples."""
    metric = WRAPPED[name]()
    metric.load_state_dict(torch.load(Path(__file__).with_name("states_v1.pt"), weights_only=True)[name])
    assert in_full(computed(metric, part(slice(20, N)))) == in_full(computed(WRAPPED[name](), OUTPUT))


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (Weighted(m.Accuracy(), "a"), Weighted(m.Accuracy(), "b")),
        (Weighted(m.Accuracy(), "a"), Weighted(m.Precision(), "a")),
        (Weighted(m.Accuracy(), "a"), Weighted(m.Accuracy(ignore_index=0), "a")),
        (Weighted(m.Accuracy(), "a"), Weighted(BySlice(m.Accuracy(), "a"), "a")),
        (Weighted(m.Accuracy(), "a"), m.Accuracy()),
    ],
)
def test_the_state_of_another_is_refused(saved, other):
    with pytest.raises(ValueError, match=r"cannot load|but this one has"):
        other.load_state_dict(saved.state_dict())


@pytest.mark.ranks(min_size=2)
def test_ranks_must_wrap_the_same_metric_in_the_same_way(ranks):
    def job():
        inner = Bootstrap(m.Accuracy(), seed=mine([1], 2))
        return error_of(BySlice(inner, "site").compute)

    assert all("seed=1" in error and "seed=2" in error for error in ranks.run(job))


def test_the_metric_inside_stays_as_it_was():
    inner = mae()
    weighted = Weighted(inner, "weight")
    engine = Engine(lambda engine, batch: batch)
    members = {
        "plain": inner,
        "weighted": weighted,
        "site": BySlice(weighted, "site"),
        "gap": inner - weighted,
    }
    for name, metric in members.items():
        metric.attach(engine, name)
    Bootstrap(inner - weighted, 4).attach(engine, "interval")
    metrics = engine.run([OUTPUT]).metrics
    assert metrics["plain"] == attached(mae(), OUTPUT)["it"]
    assert metrics["weighted"] == attached(Weighted(mae(), "weight"), OUTPUT)["it"]
    assert metrics["interval"] == metrics["gap"] == metrics["plain"] - metrics["weighted"]
    assert (inner.num_samples, weighted.num_samples) == (N, N - 5)


def test_in_a_group_a_wrapper_sees_the_whole_output_and_the_others_the_pair(ranks):
    def job():
        members = {
            "pair": m.MeanAbsoluteError(lambda pair: (pair[1], pair[0])),
            "site": BySlice(mae("other"), "site"),
            "inner": m.MetricGroup({"twice": 2 * Weighted(mae(), "weight"), "plain": m.MeanAbsoluteError()}),
            "interval": Bootstrap(mae(), 4),
        }
        before = exchanges_so_far()
        metrics = attached(m.MetricGroup(members), part(slice(world().rank, N, world().size)))
        return metrics, exchanges_so_far() - before

    plain, interval = attached(mae(), OUTPUT)["it"], computed(Bootstrap(mae(), 4), OUTPUT)
    expected = {
        "pair": plain,
        "site": (by_site := computed(BySlice(mae("other"), "site"), OUTPUT)),
        "inner": {"twice": 2 * computed(Weighted(mae(), "weight"), OUTPUT), "plain": plain},
        "interval": interval,
    }
    spelled = {"interval": plain, "interval/low": interval.low, "interval/high": interval.high}
    spelled |= {f"site/{key}": value for key, value in by_site.items()}
    assert ranks.run(job) == [({"it": expected} | expected | spelled, 1)] * ranks.size


def test_a_group_inside_a_wrapper_serves_transforms_of_the_pair_and_of_the_dict():
    group = m.MetricGroup({"pair": m.MeanAbsoluteError(lambda pair: pair), "dict": mae("other")})
    expected = {
        name: computed(Weighted(mae(key), "weight"), OUTPUT)
        for name, key in [("pair", "y_pred"), ("dict", "other")]
    }
    assert attached(Weighted(group, "weight"), OUTPUT) == {"it": expected} | expected


def test_a_wrapper_in_a_group_and_beside_it_would_count_twice():
    engine, wrapper = Engine(lambda engine, batch: batch), Weighted(mae(), "weight")
    wrapper.attach(engine, "alone")
    m.MetricGroup({"again": wrapper}).attach(engine, "group")
    with pytest.raises(ValueError, match="Weighted would count each batch twice"):
        engine.run([OUTPUT])


def test_a_running_average_of_a_weighted_metric():
    average = m.RunningAverage(Weighted(m.Accuracy(), 2), alpha=0.5)
    assert attached(average, ([1, 0], [1, 1], [3, 1]), ([1, 0], [1, 1], [1, 3]))["it"] == 0.5


def test_a_local_metric_stays_local(ranks):
    def job():
        return computed(Weighted(m.MeanAbsoluteError(group=local()), 2), ([0], [world().rank], [0.5]))

    assert ranks.run(job) == list(range(ranks.size))


@pytest.mark.parametrize(
    ("column", "output", "message"),
    [
        ("weights", OUTPUT, "Weighted's weight is the key 'weights', but the output has the keys"),
        ("weight", ([1], [1]), "the output is a tuple and not a dict"),
        (2, ([1], [1]), "the output has 2 entries"),
        (2, torch.ones(3), "the output is a Tensor and not a tuple"),
        (0, [{"y": 1}], "the output is a list of dicts"),
        (0, ([1], [1], [1]), "but one is a column"),
        (2, ([1], [1], 0.5), "must have a batch dimension"),
        (2, ([1], [1], ["heavy"]), "Weighted's weight must be a tensor"),
        (2, ([1, 1], [1], [1, 1]), "y_pred and y must"),
    ],
)
def test_a_column_that_is_not_there(column, output, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Weighted(m.Accuracy(), column).update(output)


def test_no_member_takes_a_batch_that_another_refuses():
    metric = Weighted(m.MetricGroup({"a": mae(), "b": mae("other")}), "weight")
    with pytest.raises(ValueError, match="same shape"):
        metric.update(OUTPUT | {"y_pred": OUTPUT["y"] + 9, "other": torch.zeros(N, 2)})
    assert computed(metric, OUTPUT)["a"] == computed(Weighted(mae(), "weight"), OUTPUT)


class NewTerms(m.MeanAbsoluteError):
    def terms(self, batch):
        return super().terms(batch)


class OwnUpdate(m.MeanAbsoluteError):
    def update(self, output):
        super().update(output)


class Counts(m.MeanAbsoluteError):
    _state_dict_all_req_keys = ("calls",)


@pytest.mark.parametrize(
    ("wrapper", "metric", "message"),
    [
        (Weighted, Undeclared(), "Undeclared, which does not declare .* set terms_are_per_sample = True"),
        (Bootstrap, 1 + NewTerms(), "NewTerms, which does not declare"),
        (Weighted, BySlice(Undeclared(), 2), "Weighted cannot take Undeclared"),
        (Weighted, OwnUpdate(), "OwnUpdate, which has an update of its own"),
        (Bootstrap, m.EpochMetric(l1_loss, order="dataset"), "EpochMetric"),
        (BySlice, Counts(), "Counts, which keeps some of its state outside terms"),
        (BySlice, m.Frequency(), "Frequency"),
        (BySlice, m.RunningAverage(m.Accuracy()), "RunningAverage, which has no terms"),
        (BySlice, ignite.metrics.Accuracy(), "ignite's Accuracy"),
        (BySlice, m.Accuracy, "takes a metric"),
    ],
)
def test_what_a_wrapper_cannot_take_is_refused_by_name(wrapper, metric, message):
    with pytest.raises(TypeError, match=message):
        wrapper(metric, 2)


def declared(terms, formula=lambda self, total: 0):
    return type("Claims", (m.Metric,), {"terms_are_per_sample": True, "terms": terms, "formula": formula})


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (lambda self, batch: {"x": Sum(batch.error[batch.error > 0])}, "its term 'x' has the shape"),
        (lambda self, batch: {"x": Count(int((batch.error > 0).sum()))}, "its term 'x' is the number"),
        (lambda self, batch: {"x": Sum(batch.error.sort().values)}, "that sample alone gives"),
        (lambda self, batch: {"x": Sum(torch.cat([batch.y_pred, batch.y]))}, "that sample alone gives"),
    ],
)
def test_check_metric_finds_a_false_declaration(terms, message):
    with pytest.raises(AssertionError, match=f"With terms_are_per_sample = True.*{message}"):
        check_metric(declared(terms), (OUTPUT["y_pred"], OUTPUT["y"]))


def test_terms_that_cannot_serve_are_refused_at_the_first_update():
    with pytest.raises(TypeError, match="Claims has no terms for each sample: its term 'x' has the shape"):
        Weighted(declared(lambda self, batch: {"x": Sum(batch.error[1:])})(), "weight").update(OUTPUT)
    with pytest.raises(TypeError, match="its formula gets 'x' as Samples"):
        Weighted(declared(lambda self, batch: {"x": Samples(batch.error)})(), "weight").update(OUTPUT)


def test_a_declared_metric_of_ones_own_gets_weights():
    times = torch.arange(N) % 4
    repeated = computed(Everything(), tuple(OUTPUT[key].repeat_interleave(times) for key in ("y_pred", "y")))
    for unit in (1, 1 / 64):
        result = computed(Weighted(Everything(), "weight"), OUTPUT | {"weight": times * unit})
        assert in_full(result) == in_full(repeated)


def test_per_sample_does_not_communicate_or_change_the_metric(ranks):
    def job():
        metric = m.MeanAbsoluteError(itemgetter("a", "b"))
        metric.update(([0.0], [2.0]))
        before = exchanges_so_far()
        # Only rank 0 asks, which must not shift how the ranks match their metrics.
        own = [metric.per_sample({"a": [0.0, 0.0], "b": [5.0, -7.0]}).tolist() for _ in range(mine([2], 0))]
        return (
            own,
            exchanges_so_far() - before,
            metric.compute(),
            computed(Weighted(mae(), "weight"), OUTPUT) > 0,
        )

    assert ranks.run(job) == [([[5, 7]] * 2, 0, 2, True)] + [([], 0, 2, True)] * (ranks.size - 1)


def test_per_sample_of_other_metrics():
    output = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([4.0, 1.0]), [0.5, 0]
    assert Undeclared().per_sample(output).tolist() == [3, 0]
    assert m.Loss(l1_loss).per_sample(output).tolist() == [3, 1]
    weighted = Weighted(m.MeanAbsoluteError(), 2).per_sample(output).tolist()
    assert (weighted[0], math.isnan(weighted[1])) == (3, True)
    assert m.Accuracy().per_sample(([], [])).shape == (0,)
    with pytest.raises(TypeError, match="One sample has no result in this BySlice"):
        BySlice(m.Accuracy(), 2).per_sample(output)
    with pytest.raises(ValueError, match=r"targets other than 0 and 1 .*, such as 7: 1 on rank 0\.$"):
        m.Accuracy().per_sample(([1], [7]))


def test_per_sample_says_if_a_formula_fails():
    with pytest.warns(RuntimeWarning, match="per_sample gives NaN for ZeroDivisionError"):
        result = (1 / m.MeanAbsoluteError()).per_sample(([0.0, 0.0], [0.0, 2.0])).tolist()
    assert (math.isnan(result[0]), result[1]) == (True, 0.5)


def test_a_metric_does_not_keep_its_wrappers_alive():
    metric = mae()
    wrapper = Weighted(metric, "weight")
    computed(wrapper, OUTPUT)
    metric.per_sample(OUTPUT)
    collector = weakref.ref(wrapper._collectors[0])
    del wrapper
    gc.collect()
    assert (collector(), metric._rank_state.feeds) == (None, {})
