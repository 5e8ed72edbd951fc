"""The kernels for rows give the bits of the torch path."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from instep import metrics
from instep.metrics import regression, row_sums
from instep.metrics.classification.softmax import Softmax
from instep.metrics.kernels import rows, terms
from instep.metrics.statistics import Sum, sums

from catalogue import seeded
from kernel_paths import with_kernels, without_kernels

quick = settings(derandomize=True, max_examples=30, deadline=None, database=None)
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
# Around each change in the number of blocks, with a short or an odd last one.
LENGTHS = [
    1,
    2,
    3,
    4,
    7,
    12,
    31,
    768,
    255,
    1000,
    4095,
    4096,
    4097,
    8191,
    8192,
    8193,
    12289,
    16384,
    16385,
    16387,
    20000,
    20001,
]


@st.composite
def pairs(draw, dtype, other=None):
    shape = (draw(st.integers(1, 4)), draw(st.sampled_from(LENGTHS)))
    return [draw(matrices(shape, each)) for each in (dtype, other or dtype)]


@st.composite
def matrices(draw, shape, dtype):
    generator = seeded(draw(st.integers(0, 999)))
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        values *= draw(st.sampled_from([1, 1, 1, 300, limits.tiny]))
        odd = [math.nan, math.inf, -math.inf, -0.0, limits.tiny / 4, limits.max]
        for value in draw(st.lists(st.sampled_from(odd), max_size=2)):
            values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = value
    values = values.to(dtype) if dtype.is_floating_point else (40 * values).long().to(dtype)
    by_columns, spaced = values.T.contiguous().T, values.repeat_interleave(2, 1)[:, ::2]
    return draw(st.sampled_from([values, by_columns, spaced, values[:1].expand(shape)]))


def assert_same_on_both_paths(function):
    with with_kernels():
        quickly = function()
    with without_kernels():
        assert repr(quickly) == repr(function())


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtypes",
    [
        *((each,) for each in (*FLOATS, torch.uint8, torch.int16, torch.int64, torch.bool)),
        (torch.bfloat16, torch.float32),
    ],
    ids=str,
)
@quick
@given(st.data())
def test_any_dtype(dtypes, data):
    a, b = data.draw(pairs(*dtypes))
    assert_same_on_both_paths(lambda: row_sums.sum_in_blocks(terms.squared_error_in_place, a, b).tolist())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_number_of_16_bits_is_read_as_torch_reads_it(dtype):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    with with_kernels():
        out = rows.each_term(terms.itself, numbers)
    assert repr(out.tolist()) == repr(numbers.tolist())


@quick
@given(pairs(torch.float64))
def test_halving(pair):
    assert_same_on_both_paths(lambda: row_sums.sum_each_sample(pair[0]).tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        metrics.MeanAbsoluteError,
        metrics.CosineSimilarity,
        metrics.MeanPairwiseDistance,
        partial(metrics.MeanPairwiseDistance, 1),
        metrics.Entropy,
        metrics.KLDivergence,
        metrics.JSDivergence,
    ],
)
@quick
@given(pairs(torch.float32))
def test_the_terms_of_each_sample(make, pair):
    def terms_and_nans():
        batch = (metric := make()).inputs.read(*metric.inputs.unpack(tuple(pair)))
        (total,) = (each for each in metric.terms(batch).values() if isinstance(each, Sum))
        return total._terms[0].tolist(), batch.common_terms["nan"]._mask.tolist()

    assert_same_on_both_paths(terms_and_nans)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(150, 1001), (3, 70_001), (9, 5, 41, 43), (2, 7, 0)])
def test_a_softmax_of_several_pieces(shape, dtype):
    logits = (20 * torch.randn(shape, generator=seeded(0))).to(dtype)
    logits[0, 1], logits[1, 2] = -math.nan, -math.inf

    def results():
        softmax = Softmax(logits)
        p = torch.empty(softmax.logits[0].shape, dtype=torch.float64)
        entropies = softmax.sum_of(terms.expected_log, p)
        return [each.tolist() for each in (entropies, p, softmax.totals(), softmax.largest)]

    assert_same_on_both_paths(results)


OF_SCALARS = [metrics.MeanSquaredError, metrics.MeanAbsoluteError] + [
    kind
    for name in regression.__all__
    if "Median" not in name and "Rank" not in name and "MeanRelative" not in name
    for kind in [getattr(regression, name)]
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "dtype"),
    [*((each, torch.float32) for each in OF_SCALARS), (regression.PearsonCorrelation, torch.float64)],
)
@quick
@given(st.data())
def test_sums_of_terms_that_are_never_held(make, dtype, data):
    y_pred, y = (side[0] for side in data.draw(pairs(dtype)))
    y = torch.where(torch.arange(len(y)) == 2, data.draw(st.sampled_from([y, y_pred, -y_pred, 0.0])), y)

    def totals():
        (metric := make()).update((y_pred, y))
        return metric._rank_state.snapshot(with_restored=False).values()

    with with_kernels():
        quickly = totals()
    with without_kernels(), mock.patch.object(sums, "_can_peel", lambda *_: False):
        assert repr(quickly) == repr(totals())


def test_operands_of_another_shape_are_refused():
    with (
        with_kernels(),
        pytest.raises(ValueError, match=r"shape \(2, 4\) has no element for each of \(2, 5\)"),
    ):
        row_sums.sum_in_blocks(terms.squared_error_in_place, torch.ones(2, 5), torch.ones(2, 4))
