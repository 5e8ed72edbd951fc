"""Sum is held against fractions."""

import math
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from instep.metrics.statistics import Sum, sums

LARGEST, SMALLEST_NORMAL, SMALLEST = sys.float_info.max, sys.float_info.min, math.ulp(0.0)

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
finite = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False),
    st.floats(-4 * SMALLEST_NORMAL, 4 * SMALLEST_NORMAL),
    st.floats(LARGEST / 4, LARGEST),
    st.floats(-LARGEST, -LARGEST / 4),
)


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
        assert state.table.abs().max() < (8 + 2) * 2**32
    total = 200 * Fraction(value)
    assert Sum.value(Sum.export(state)) == ([total] * 2 if shape else total)


def test_the_exports_of_a_million_ranks_do_not_overflow():
    values = [LARGEST, -0.1, SMALLEST] * 5000
    assert Sum.value(exported([values]) * 2**20) == 2**20 * 5000 * exact(values[:3])


def test_one_object_adds_to_several_states_and_works_once(monkeypatch):
    passes, accumulate = [], sums._accumulate
    monkeypatch.setattr(sums, "_accumulate", lambda *args: passes.append(accumulate(*args)))
    shared = Sum(tensor([0.5, 0.25]))
    once, twice = shared.add_to(None), shared.add_to(shared.add_to(None))
    assert [Sum.value(Sum.export(state)) for state in (once, twice)] == [0.75, 1.5]
    assert len(passes) == 1
