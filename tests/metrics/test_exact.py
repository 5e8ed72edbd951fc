import math
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from instep.metrics import exact

from catalogue import seeded

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
HUGE, TINY = Fraction(10**400), Fraction(1, 10**400)
inf, nan = math.inf, math.nan


@pytest.mark.parametrize("shape", [(), (1,), (2,), (7,), (3, 11), (4097,), (70_001,)])
def test_sums_of_samples_miss_no_element_and_change_none(shape):
    integers = torch.randint(-1000, 1000, (3, *shape), generator=seeded(0))
    elements, expected = integers.double(), integers.reshape(3, -1).sum(1).tolist()
    assert exact.sum_each_sample(elements).tolist() == expected
    assert exact.sum_over_elements(torch.neg_, elements).neg().tolist() == expected
    assert elements.equal(integers.double())


def test_samples_without_elements_sum_to_zero():
    assert exact.sum_each_sample(torch.ones(2, 0)).tolist() == [0, 0]


@pytest.mark.parametrize("length", [37, 70_001])
def test_the_sum_of_a_sample_does_not_depend_on_its_batch(length):
    a, b = torch.randn(2, 19, length, generator=seeded(0))
    one_by_one = [exact.sum_over_elements(torch.mul, a[[row]], b[[row]]).item() for row in range(19)]
    assert exact.sum_over_elements(torch.mul, a, b).tolist() == one_by_one


@quick
@given(st.floats(1e-100, 1e100), st.floats(-1e100, -1e-100))
def test_the_parts_of_a_product_add_up_to_it(a, b):
    parts = exact.product_parts(*torch.tensor([a, b], dtype=torch.float64))
    assert sum(Fraction(part.item()) for part in parts) == Fraction(a) * Fraction(b)


def test_a_product_that_overflows_is_infinite():
    large = torch.tensor(1e200, dtype=torch.float64)
    assert sum(exact.product_parts(large, -large)) == -inf


@quick
@given(st.integers(1, 10**60), st.integers(1, 10**60), st.integers(-1900, 1800))
@example((2**53 + 1) ** 2 * 10**40 + 1, 10**40, 0)
@example((2**53 + 3) ** 2 * 10**40 - 1, 10**40, 0)
def test_the_square_root_is_the_nearest_float(numerator, denominator, exponent):
    value = Fraction(numerator, denominator) * Fraction(2) ** exponent
    root = exact.square_root(value)
    below, above = ((Fraction(root) + Fraction(math.nextafter(root, side))) / 2 for side in (0, inf))
    assert below**2 <= value <= above**2


@pytest.mark.parametrize(
    ("value", "root"),
    [
        (0, 0.0),
        (Fraction(9, 4), 1.5),
        (HUGE, 1e200),
        (TINY, 1e-200),
        (HUGE**2, inf),
        (inf, inf),
        (nan, nan),
        (-HUGE, nan),
        (-inf, nan),
    ],
)
def test_square_roots_at_the_edges(value, root):
    assert repr(exact.square_root(value)) == repr(root)


@pytest.mark.parametrize(
    ("numerator", "denominator", "quotient"),
    [
        (1, 3, Fraction(1, 3)),
        (HUGE, TINY, HUGE**2),
        (0, 0, nan),
        (TINY, 0, inf),
        (-1, 0, -inf),
        (nan, 0, nan),
        (1, nan, nan),
        (inf, TINY, inf),
        (inf, -HUGE, -inf),
        (HUGE, inf, Fraction(0)),
        (inf, inf, nan),
    ],
    ids=lambda value: str(value)[:6],
)
def test_division_never_rounds_or_raises(numerator, denominator, quotient):
    assert repr(exact.divide(numerator, denominator)) == repr(quotient)


def test_what_is_too_large_becomes_infinite():
    assert [exact.to_float(value) for value in (HUGE, -HUGE, TINY)] == [inf, -inf, 0]
    assert [exact.exponential(value) for value in (Fraction(710), HUGE, -inf, 0)] == [inf, inf, 0, 1]


# Each fork has a first call of its own. Unguarded, about 1 in 50 goes wrong on an Intel Xeon.
FIRST_CALLS = """
import os, numpy, torch, instep.metrics
x, wrong = torch.from_numpy(numpy.linspace(0, 100, 40_000)), 0
for _ in range(300):
    if not (child := os.fork()):
        torch.set_num_threads(8)
        x + 1, x + 1
        os._exit(not x.exp().equal(x.exp()))
    wrong += os.waitpid(child, 0)[1] != 0
print(wrong)
"""


@pytest.mark.slow
def test_a_first_exponential_on_several_threads_has_all_its_digits():
    assert subprocess.check_output([sys.executable, "-c", FIRST_CALLS], text=True, timeout=300) == "0\n"
