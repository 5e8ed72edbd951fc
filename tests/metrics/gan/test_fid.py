import math
from fractions import Fraction

import ignite.metrics
import pytest
import torch
from ignite.exceptions import NotComputableError
from scipy import linalg

from instep.distributed import world
from instep.metrics import FID, BySlice, MetricGroup
from instep.metrics.gan import fid
from instep.metrics.statistics import outer_products

from catalogue.generative import features, frechet_distance
from helpers import on_thread_counts

pytestmark = pytest.mark.filterwarnings("error")


def computed(a, b, batch_size=None):
    metric = FID(a.shape[1])
    for output in zip(a.split(batch_size or len(a)), b.split(batch_size or len(b)), strict=True):
        metric.update(output)
    return metric.compute()


def from_the_samples(a, b):
    """It takes no root of a covariance, so a singular one costs it no digits."""
    a, b = a.double().numpy(), b.double().numpy()
    gap, (a, b) = a.mean(0) - b.mean(0), ((each - each.mean(0)) / math.sqrt(len(a) - 1) for each in (a, b))
    return gap @ gap + (a * a).sum() + (b * b).sum() - 2 * linalg.svdvals(a @ b.T).sum()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int32, torch.bool])
def test_agrees_with_scipy_over_several_products_and_blocks(dtype):
    a, b = features(4500, 70, torch.float64)()
    a, b = (each > 1 if dtype is torch.bool else (each * 3).to(dtype) for each in (a, b))
    result = computed(a, b)
    assert result == pytest.approx(frechet_distance(a.double().numpy(), b.double().numpy()), rel=1e-12)
    assert computed(a.flip(0), b.roll(7, 0), 333) == result


def test_the_largest_products_are_exact():
    """Both halves of each element are as large as they can be, and odd, in as many rows as are multiplied."""
    units = [((2**20 - 1 - i % 3) << 21) + 2**20 - 1 - i % 5 for i in range(2049)]
    (metric := FID(1)).update((torch.tensor(units, dtype=torch.float64)[:, None] / 2**41,) * 2)
    tables = metric.state_dict()["content"]["tables"]
    total = sum(
        limb.item() * Fraction(2) ** (32 * int(key.partition(":")[0].split()[-1]))
        for key, limb in tables.items()
        if key.startswith("y version 1 products")
    )
    assert total == Fraction(sum(each * each for each in units), 2**82)


@pytest.mark.parametrize("kind", ["few samples", "dead features", "repeated features", "constant"])
def test_singular_covariances(kind):
    a, b = features(6 if kind == "few samples" else 60, 12)()
    if kind == "dead features":
        a[:, :3], b[:, 2:5] = 0, 0.1
    elif kind == "repeated features":
        a[:, 5:] = a[:, :1]
    elif kind == "constant":
        a[:] = 0.3
    assert computed(a, b) == pytest.approx(from_the_samples(a, b), rel=1e-12)


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_equal_sets_have_no_distance(value):
    assert computed(*torch.full((2, 10, 4), value)) == pytest.approx(0, abs=1e-30)
    a, _ = features()()
    assert 0 <= computed(a, a.flip(0)) < 1e-13


def test_a_large_offset_costs_no_digits():
    a, b = ((each * 64).round().double() for each in features()())
    assert computed(a + 2.0**35, b + 2.0**35) == pytest.approx(computed(a, b), rel=1e-14)


@pytest.mark.parametrize("exponent", [-120, 120])
def test_any_scale(exponent):
    a, b = features(dtype=torch.float64)()
    scaled = computed(a * 2.0**exponent, b * 2.0**exponent)
    assert scaled * 4.0**-exponent == pytest.approx(computed(a, b), rel=1e-14)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (1e15, 1), (0, 1e-80)])
def test_digits_that_rounding_takes_are_told_of(offset, scale):
    with pytest.warns(RuntimeWarning, match="FID has lost digits.*Subtract a common offset"):
        computed(*(each * scale + offset for each in features(dtype=torch.float64)()))


def test_too_few_samples():
    with pytest.raises(NotComputableError):
        computed(torch.zeros(0, 2), torch.zeros(0, 2), 1)
    with pytest.warns(RuntimeWarning, match="at least 2 samples"):
        assert math.isnan(computed(torch.ones(1, 2), torch.zeros(1, 2)))


@pytest.mark.parametrize("bad", [math.nan, -math.inf, 1e200])
def test_features_that_are_not_finite(bad):
    a, b = features(dtype=torch.float64)()
    b[3, 1] = bad
    with pytest.warns(RuntimeWarning, match="NaN, infinite or above 1e.60: 1 on rank 0"):
        assert math.isnan(computed(a, b))


@pytest.mark.parametrize("real", [0, 40])
def test_unequal_numbers_of_samples_are_refused_and_change_nothing(real):
    (a, b), metric = features()(), FID(5)
    metric.update((a, b))
    with pytest.raises(ValueError, match="generated and real samples in a batch should be equal"):
        metric.update((a, b[:real]))
    assert metric.compute() == computed(a, b)


def test_a_width_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"too much memory. Pool the features"):
        FID(3 * 299 * 299)


def test_the_state_does_not_grow_with_the_samples():
    def size(copies):
        metric, output = FID(5), features()()
        for _ in range(copies):
            metric.update(output)
        content = metric.state_dict()["content"]
        return content["gathered"], sum(table.nbytes for table in content["tables"].values())

    assert size(1) == size(200)


def test_merge_and_groups():
    (a, b), first, second = features()(), FID(5), FID(5)
    group = MetricGroup({"fid": first, "twice": 2 * first})
    group.update((a[:9] * 2**10, b[:9]))
    second.update((a[9:], b[9:]))
    first.merge(second)
    expected = computed(torch.cat([a[:9] * 2**10, a[9:]]), b)
    assert group.compute() == {"fid": expected, "twice": 2 * expected}


def test_one_sample_has_no_result():
    with pytest.raises(TypeError, match="One sample has no result"):
        FID(5).per_sample(features()())


def test_the_first_format_loads():
    """Of 1, 2 and 3, and of 0, 3 and 6."""
    values = {"y_pred": (6, 14), "y": (9, 45)}
    tables = {"count:Count": torch.tensor(3)}
    for side, (total, squares) in values.items():
        parts = {"rounded": torch.tensor(0), "sums 0": torch.tensor([total])}
        parts["products -1"] = torch.tensor([squares << 32])
        tables |= {f"{side} version 1 {part}:OuterProducts": table for part, table in parts.items()}
    state = FID(1).state_dict()
    state["content"] = {"layout": "1 features", "tables": tables, "gathered": {}}
    (metric := FID(1)).load_state_dict(state)
    assert metric.compute() == 5

    state["content"]["tables"] = {key.replace("version 1", "version 2"): each for key, each in tables.items()}
    metric.load_state_dict(state)
    with pytest.raises(ValueError, match="Upgrade instep"):
        metric.compute()


def test_ignites_state_is_told_of():
    (theirs := ignite.metrics.FID(5)).update(features()())
    with pytest.warns(UserWarning, match="FID does not load the state that ignite's saved"):
        FID(5).load_state_dict(theirs.state_dict())


def test_an_interrupted_compute_counts_nothing_twice(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (metric := FID(5)).update(features()())
    with monkeypatch.context() as patch:
        patch.setattr(outer_products, "_top_of_triangle", interrupt)
        with pytest.raises(KeyboardInterrupt):
            metric.compute()
    with pytest.raises(RuntimeError, match="interrupted, so there is no result until a reset"):
        metric.compute()


@pytest.mark.parametrize("samples", [200, 400])
def test_same_bits_on_any_number_of_threads(samples):
    output = features(samples, 300)()
    assert len(set(on_thread_counts(lambda: computed(*output)))) == 1


def test_ranks_with_features_of_other_sizes(ranks):
    """So each has limbs that the others lack."""
    a, b = features(40, 3)()
    a = a * 1e5 ** torch.arange(-2.0, 2.0).repeat_interleave(10)[:, None]

    def job():
        metric, rank = FID(3), world().rank
        for output in list(zip(a.split(10), b.split(10), strict=True))[rank :: world().size]:
            metric.update(tuple(each.to(world().device) for each in output))
        return metric.compute()

    assert ranks.run(job) == [computed(a, b)] * ranks.size


@pytest.mark.ranks(backends=["threads"])
def test_ranks_on_other_processors_return_one_value(ranks, monkeypatch):
    (a, b), distance = features()(), fid._frechet_distance
    expected = computed(a, b)
    monkeypatch.setattr(fid, "_frechet_distance", lambda *sides: distance(*sides) + world().rank * 1e-9)

    def job():
        plain, by_site = FID(5), BySlice(FID(5), 2)
        if world().rank == world().size - 1:
            plain.update((a, b))
            by_site.update((a, b, ["north"] * len(a)))
        return plain.compute(), by_site.compute()["north"]

    assert ranks.run(job) == [(expected, expected)] * ranks.size
