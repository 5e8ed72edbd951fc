"""HSIC and MaximumMeanDiscrepancy, which are means over batches."""

import io
import math
from functools import partial
from statistics import fmean

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError

import instep.metrics
from instep.distributed import eval_loader, world
from instep.metrics import HSIC, MaximumMeanDiscrepancy, MetricGroup

from catalogue.generative import embeddings, hsic, squared_discrepancy
from helpers import on_thread_counts

pytestmark = pytest.mark.filterwarnings("error")

X, Y = embeddings(46, (3,))
SIZES = [7, 7, 7, 5, 9, 7, 4]
BATCHES = list(zip(X.split(SIZES), Y.split(SIZES), strict=True))
MAKERS = {
    "HSIC": lambda package=instep.metrics: package.HSIC(),
    "HSIC with sigmas": lambda package=instep.metrics: package.HSIC(2.0, 3.0),
    "MMD": lambda package=instep.metrics: package.MaximumMeanDiscrepancy(2.0),
}
each_metric = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def fed(metric, batches):
    for batch in batches:
        metric.update(tuple(each.to(world().device) for each in batch))
    return metric


def computed(metric, batches=BATCHES):
    return fed(metric, batches).compute()


def mean_of(reference, batches=BATCHES):
    return fmean(reference(x.double().numpy(), y.double().numpy()) for x, y in batches)


def test_batches_that_are_held_together_stay_apart():
    expected = [mean_of(hsic), mean_of(partial(hsic, sigma_x=2, sigma_y=3))]
    expected.append(math.sqrt(mean_of(partial(squared_discrepancy, var=2))))
    assert min(expected) > 0
    assert [computed(make()) for make in MAKERS.values()] == pytest.approx(expected, rel=1e-12)


@each_metric
def test_agrees_with_ignite_over_batches(make):
    """Its float32 kernels would lose digits where the terms of HSIC cancel."""
    expected = computed(make(ignite.metrics), [(x.double(), y.double()) for x, y in BATCHES])
    assert computed(make()) == pytest.approx(expected, rel=1e-6)


@each_metric
def test_same_bits_over_the_same_batches(make, ranks):
    expected = computed(make())
    torch.save(fed(make(), BATCHES[:3]).state_dict(), file := io.BytesIO())
    saved = file.getvalue()

    def job():
        rank, size = world().rank, world().size
        dealt, on_the_last = make(), make()
        results = [computed(dealt, BATCHES[::-1][rank::size]), dealt.compute()]
        results.append(computed(on_the_last, BATCHES if rank == size - 1 else [(X[:0], Y[:0])]))
        (resumed := make()).load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
        results.append(computed(resumed, BATCHES[3:][rank::size]))
        return results, dealt.num_samples, dealt.state_dict()

    for results, samples, state in ranks.run(job):
        (loaded := make()).load_state_dict(state)
        assert (results, samples, loaded.compute()) == ([expected] * 4, len(X), expected)


def test_attached_in_a_group_over_eval_loader(ranks):
    def job():
        engine = Engine(lambda _, batch: batch)
        MetricGroup({name: make() for name, make in MAKERS.items()}).attach(engine, "all")
        return engine.run(eval_loader(list(zip(X, Y, strict=True)), batch_size=8)).metrics["all"]

    batches = list(zip(X.split(8), Y.split(8), strict=True))
    expected = {name: computed(make(), batches) for name, make in MAKERS.items()}
    assert ranks.run(job) == [expected] * ranks.size


@each_metric
def test_same_bits_on_any_number_of_threads(make):
    """The exact total shows a last bit that the mean may round away."""
    shapes = [(211, 3), (333, 5), (40, 3001), (37, 2003), (24, 9001)]
    batches = [[each.double() / math.sqrt(width) for each in embeddings(n, (width,))] for n, width in shapes]

    def total():
        return tuple(fed(make(), batches).state_dict()["content"]["tables"]["estimates:Sum"].tolist())

    assert len(set(on_thread_counts(total))) == 1


@each_metric
def test_the_layout_of_a_batch_and_its_place_in_a_fold_make_no_difference(make):
    x, y = (each.double() / 4 for each in embeddings(33, (71,)))
    expected = computed(make(), [(x, y)])
    assert computed(make(), [(x, y)] * 4) == computed(make(), [(x.T.contiguous().T, y)]) == expected


@each_metric
def test_a_large_offset_costs_no_digits(make):
    x, y = X.double(), Y.double()
    assert computed(make(), [(x + 1e6, y + 1e6)]) == pytest.approx(computed(make(), [(x, y)]), rel=1e-9)


@pytest.mark.parametrize("row", [0, 1])
def test_an_outlier_costs_the_other_samples_no_digits(row):
    x, y = X[:14].double(), Y[:14].double()
    x[row] = 1e9
    expected = hsic(x.numpy(), y.numpy(), 2, 3), math.sqrt(squared_discrepancy(x.numpy(), y.numpy(), 2))
    results = [computed(metric, [(x, y)]) for metric in (HSIC(2, 3), MaximumMeanDiscrepancy(2))]
    assert min(expected) > 0
    assert results == pytest.approx(expected, rel=1e-12)


@each_metric
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("side", "row"), [(0, 0), (0, 3), (1, 0), (1, 3)])
def test_values_that_are_not_finite(make, bad, side, row):
    batch = [X.clone(), Y.clone()]
    batch[side][row, 1] = bad
    with pytest.warns(RuntimeWarning, match="batches that are not finite.*: 1 on rank 0"):
        assert math.isnan(computed(make(), [*BATCHES, batch]))


def test_a_median_distance_of_zero_is_told_of():
    labels = X[:, 0] > 1
    with pytest.warns(RuntimeWarning, match="median distance is 0 .then give sigma_x or sigma_y"):
        assert math.isnan(computed(HSIC(), [(X[:12], labels[:12])]))
    expected = hsic(X[:12].double().numpy(), labels[:12].double().numpy(), sigma_y=1)
    assert computed(HSIC(sigma_y=1), [(X[:12], labels[:12])]) == pytest.approx(expected, rel=1e-12)


def test_estimates_below_zero():
    assert squared_discrepancy(X.numpy(), X.numpy()) < 0
    assert computed(MaximumMeanDiscrepancy(), [(X, X)]) == 0
    crossed = torch.tensor([0.0, 0, 9, 9]), torch.tensor([0.0, 9, 0, 9])
    assert computed(HSIC(1, 1), [crossed, (crossed[0], crossed[0])]) == pytest.approx(1 / 3)


def test_hsic_leaves_out_small_batches_or_refuses_them():
    small, expected, metric = (X[:3], Y[:3]), computed(HSIC()), HSIC()
    group = MetricGroup({"it": metric})
    assert (computed(metric, [*BATCHES, small]), metric.num_samples) == (expected, len(X))
    metric.ignore_invalid_batch = False
    for strict in (metric, HSIC(ignore_invalid_batch=False), group):
        with pytest.raises(ValueError, match="at least 4 samples, got only 3"):
            strict.update(small)
    metric.ignore_invalid_batch = True
    assert computed(metric, [small]) == expected
    with pytest.raises(NotComputableError, match="at least one batch of 4 or more samples"):
        computed(HSIC(), [small])


def test_mmd_leaves_out_a_batch_of_one_and_says_so():
    expected = computed(MaximumMeanDiscrepancy())
    with pytest.warns(RuntimeWarning, match="batches of one sample, which it leaves out.*: 1 on rank 0"):
        assert computed(MaximumMeanDiscrepancy(), [*BATCHES, (X[:1], Y[:1])]) == expected


def test_a_new_bandwidth_holds_for_the_batches_that_follow():
    metric = fed(MaximumMeanDiscrepancy(2), BATCHES[:1])
    metric.var = torch.tensor(3.0)
    first, second = (mean_of(partial(squared_discrepancy, var=i + 2), [BATCHES[i]]) for i in range(2))
    assert computed(metric, BATCHES[1:2]) == pytest.approx(math.sqrt((first + second) / 2), rel=1e-12)


@pytest.mark.parametrize(
    ("make", "batch", "message"),
    [
        (HSIC, (X, Y[:9]), "equally many samples"),
        (HSIC, (X[:0], Y), "equally many samples"),
        (HSIC, (X, Y[:, :0]), "none empty"),
        (MaximumMeanDiscrepancy, (X, Y[:, :2]), "in the same shape"),
        (MaximumMeanDiscrepancy, (X[:, 0], Y[:, 0]), r"\(N, D, ...\)"),
    ],
)
def test_wrong_shapes_change_nothing(make, batch, message):
    metric = fed(make(), BATCHES)
    with pytest.raises(ValueError, match=message):
        metric.update(batch)
    assert metric.compute() == computed(make())


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (HSIC, "sigma_x", 0),
        (HSIC, "sigma_y", math.nan),
        (MaximumMeanDiscrepancy, "var", -1),
        (MaximumMeanDiscrepancy, "var", math.inf),
    ],
)
def test_bad_bandwidths(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        kind(**{name: value})
