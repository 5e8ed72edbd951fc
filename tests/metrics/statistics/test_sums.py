"""Sum is held against fractions."""

import math
import sys
from contextlib import nullcontext
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from instep.metrics.statistics import Sum, sums

from catalogue import seeded
from kernel_paths import with_kernels, without_kernels

LARGEST, SMALLEST_NORMAL, SMALLEST = sys.float_info.max, sys.float_info.min, math.ulp(0.0)

quick = settings(
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
finite = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False),
    st.floats(-4 * SMALLEST_NORMAL, 4 * SMALLEST_NORMAL),
    st.floats(LARGEST / 4, LARGEST),
    st.floats(-LARGEST, -LARGEST / 4),
)


@pytest.fixture(autouse=True, params=["kernel", "numpy", "torch"])
def each_path(request):
    """torch's is that of accelerators."""
    peeling = (
        mock.patch.object(sums, "_can_peel", lambda *_: False) if request.param == "torch" else nullcontext()
    )
    with with_kernels() if request.param == "kernel" else without_kernels(), peeling:
        yield


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def exact(values):
    return sum(map(Fraction, values), Fraction(0))


def exported(batches):
    state = None
    for batch in batches:
        state = Sum(tensor(batch)).add_to(state)
    return Sum.export(state)


@quick
@given(st.lists(finite, max_size=20))
@example([LARGEST] * 3)
@example([-LARGEST, SMALLEST, -0.0])
@example([SMALLEST_NORMAL, -SMALLEST])
def test_is_exact(values):
    total = Sum(tensor(values)).total()
    assert isinstance(total, Fraction)
    assert total == exact(values)


@pytest.mark.parametrize("mantissa", [1.0, -1.0, 2 - 2**-52, 2**-52 - 2, -1.2345678901234567])
def test_is_exact_at_every_exponent(mantissa):
    values = [math.ldexp(mantissa, exponent) for exponent in range(-1074, 1024)]
    assert Sum(tensor([values])).total() == [Fraction(value) for value in values]


@quick
@given(st.lists(finite, max_size=10), finite)
def test_what_cancels_leaves_the_rest(values, rest):
    assert Sum.value(exported([values, [rest], [-value for value in values]])) == Fraction(rest)


@quick
@given(st.lists(st.lists(st.lists(finite, max_size=4), min_size=1, max_size=3), min_size=1, max_size=3))
def test_ranks_merge_by_adding_their_exports(ranks):
    everything = [value for batches in ranks for batch in batches for value in batch]
    assert Sum.value(sum(map(exported, ranks))) == exact(everything)


@quick
@given(
    st.lists(finite, max_size=4),
    st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), min_size=1, max_size=3),
)
def test_nan_and_infinities_add_as_floats_do(values, specials):
    in_one_batch = Sum(tensor(specials + values)).total()
    on_many_ranks = Sum.value(sum(exported([[special], values]) for special in specials))
    assert repr(in_one_batch) == repr(on_many_ranks) == repr(sum(specials))


@quick
@given(st.lists(st.tuples(finite, finite, finite), min_size=1, max_size=6))
def test_each_column_has_its_own_sum(rows):
    assert Sum.value(exported([rows, rows])) == [2 * exact(column) for column in zip(*rows, strict=True)]


def test_a_bad_column_spoils_no_other():
    terms = tensor([[[1, math.inf], [math.nan, 2]], [[3, 4], [5, 6]]])
    assert repr(Sum(terms).total()) == repr([[Fraction(4), math.inf], [math.nan, Fraction(8)]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int32])
def test_takes_narrower_types_and_strided_views(dtype):
    terms = (100 * torch.randn(33, generator=torch.Generator().manual_seed(0))).to(dtype)
    assert Sum(terms[::2], terms[1::2]).total() == exact(terms.tolist())


def test_more_terms_than_one_pass_takes():
    assert Sum(torch.full((200_001,), -0.1, dtype=torch.float64)).total() == 200_001 * Fraction(-0.1)


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("value", [2**-19 - 2**34, 2 - 2**-52, LARGEST, -LARGEST])
def test_carries_keep_limbs_small_and_the_sum_exact(monkeypatch, shape, value):
    monkeypatch.setattr(sums, "_ROWS_BETWEEN_CARRIES", 8)
    state = None
    for _ in range(50):
        state = Sum(torch.full((4, *shape), value, dtype=torch.float64)).add_to(state)
        assert abs(state.table).max() < (8 + 2) * 2**32
    total = 200 * Fraction(value)
    assert Sum.value(Sum.export(state)) == ([total] * 2 if shape else total)


def test_the_exports_of_a_million_ranks_do_not_overflow():
    values = [LARGEST, -0.1, SMALLEST] * 5000
    assert Sum.value(exported([values]) * 2**20) == 2**20 * 5000 * exact(values[:3])


def test_one_object_adds_to_several_states_and_works_once(monkeypatch):
    passes, add = [], Sum._add_terms_to
    monkeypatch.setattr(Sum, "_add_terms_to", lambda *args: passes.append(args) or add(*args))
    shared = Sum(tensor([0.5, 0.25]))
    once, twice = shared.add_to(None), shared.add_to(shared.add_to(None))
    assert [Sum.value(Sum.export(state)) for state in (once, twice)] == [0.75, 1.5]
    assert len(passes) == 1


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1,), (129,), (140_001,), (1100, 127), (50, 3), (3, 1025), (9, 2, 1100)])
@pytest.mark.parametrize(("lowest", "highest"), [(0, 1), (-150, 20), (-1074, -1000), (-1074, 1015)])
def test_many_terms_of_any_sizes(shape, lowest, highest):
    exponents = torch.randint(lowest, highest, shape, generator=seeded(0))
    terms = torch.from_numpy(np.ldexp(np.random.default_rng(1).normal(size=shape), exponents.numpy()))
    columns = terms.reshape(len(terms), -1).T.tolist()
    in_units = [sum(n * (2**1074 // d) for n, d in map(float.as_integer_ratio, column)) for column in columns]
    assert np.ravel(Sum(terms).total()).tolist() == [Fraction(total, 2**1074) for total in in_units]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_units_fit_an_int64(sign):
    value = sign * (2 - 2**-52)
    assert Sum(torch.full((300_000,), value, dtype=torch.float64)).total() == 300_000 * Fraction(value)


@pytest.mark.parametrize("shape", [(0,), (0, 2), (2, 0)])
def test_no_terms(shape):
    assert Sum(torch.ones(shape)).total() == torch.zeros(shape[1:]).tolist()


def test_quotients_are_rounded_once():
    terms = tensor(
        [
            [0.1, LARGEST, -LARGEST, SMALLEST, math.inf, math.inf, 0],
            [0.2, LARGEST, -LARGEST, SMALLEST, 1, -math.inf, 0],
        ]
    )
    table = Sum.export(Sum(terms).add_to(None))
    thirds = [
        float(exact([0.1, 0.2]) / 3),
        LARGEST / 3 * 2,
        -LARGEST / 3 * 2,
        SMALLEST,
        math.inf,
        math.nan,
        0.0,
    ]
    assert repr(sums.rounded_quotients(table, 3).tolist()) == repr(thirds)
    assert sums.rounded_quotients(table, 1).tolist()[1:3] == [math.inf, -math.inf]


def test_sums_that_are_totalled_together_keep_their_own_terms():
    terms = [
        [tensor([0.1, -3]), tensor([1e300, 1e-300])],
        [tensor([math.inf, 1])],
        [tensor([5, 2**-1074])],
        [tensor([7])],
    ]
    together = [Sum(*each) for each in terms]
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        Sum._total_together(together)
    assert ["_alone" in vars(each) for each in together] == [True, True, True, False]
    assert [each.total() for each in together] == [
        exact([0.1, -3, 1e300, 1e-300]),
        math.inf,
        exact([5, SMALLEST]),
        7,
    ]
