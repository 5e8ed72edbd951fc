"""On the CPU, NumPy and the kernels stand in for torch. All three must give the same."""

import math
import random
import warnings
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch

from instep import metrics as m
from instep.metrics.classification import scores as ranks
from instep.metrics.classification import zeros_and_ones
from instep.metrics.classification.ratios import sum_of_quotients
from instep.metrics.exact import sum_each_sample
from instep.metrics.rec_sys import NDCG, HitRate
from instep.metrics.rec_sys.cutoffs import sums_up_to
from instep.metrics.statistics import Count, Histogram, counts, flags, masks

from catalogue import seeded
from kernel_paths import with_kernels, without_kernels

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
on_each_path = pytest.mark.parametrize("path", [without_kernels, with_kernels])


@contextmanager
def as_on_an_accelerator():
    with without_kernels(), ExitStack() as stack:
        for module in (ranks, zeros_and_ones, counts, flags, masks):
            stack.enter_context(mock.patch.object(module, "is_on_host", lambda tensor: False))
        stack.enter_context(
            mock.patch("instep.metrics.classification.inputs.narrowed", lambda labels: labels)
        )
        yield


def with_some(tensor, values, seed):
    places = torch.randint(tensor.numel(), (len(values),), generator=seeded(seed))
    tensor.view(-1)[places] = torch.tensor(values).to(tensor.dtype)
    return tensor


def hard_scores(shape, dtype, seed, has_nan=True):
    """Every other sample is full of ties."""
    scores = 3 * torch.randn(shape, generator=seeded(seed))
    scores[::2] = scores[::2].round()
    if not dtype.is_floating_point:
        return scores.abs().to(dtype)
    tiny = torch.finfo(dtype).smallest_normal / 2
    return with_some(
        scores.to(dtype), [math.inf, -math.inf, -0.0, tiny, -tiny] * 3 + [math.nan] * has_nan, seed
    )


def layouts(tensor):
    return [tensor, tensor.movedim(1, -1).contiguous().movedim(-1, 1), torch.stack([tensor] * 2, -1)[..., 0]]


def outcome(make, *batches):
    """The result or the error, with the warnings and the number of samples."""
    metric = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for batch in batches:
                metric.update(batch)
            result = metric.compute()
        except ValueError as error:
            result = error
    shown = result.tolist() if isinstance(result, torch.Tensor) else result
    return repr(shown), [str(each.message) for each in caught], metric.num_samples


def assert_like_torch(path, make, *batches):
    with as_on_an_accelerator():
        expected = outcome(make, *batches)
    with path():
        assert outcome(make, *batches) == expected


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8, torch.int64])
@pytest.mark.parametrize(
    "shape",
    [(1, 2), (7, 33), (1501, 3), (3, 50001), (5, 4, 3), (3, 300, 41), (2, 9001, 17), (1, 3, 301, 199)],
)
def test_the_best_score(shape, dtype):
    for scores in layouts(hard_scores(shape, dtype, 0)):
        (best, index), expected = ranks.best_of(scores), scores.max(1)
        is_number = ~expected.values.isnan()
        assert torch.equal(best.isnan(), ~is_number)
        assert torch.equal(best[is_number].double(), expected.values[is_number].double())
        assert torch.equal(index[is_number], expected.indices[is_number])


@pytest.mark.slow
@on_each_path
@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8, torch.int64])
def test_the_place_of_a_score(path, dtype):
    for seed, (rows, length) in enumerate([(1, 1), (2, 5), (7, 37), (33, 256), (141, 1003)]):
        index = torch.randint(-1, length + 1, (rows,), generator=seeded(seed))
        for scores in layouts(hard_scores((rows, length), dtype, seed)):
            with as_on_an_accelerator():
                expected = ranks.place_of(index, scores)
            with path():
                found = ranks.place_of(index, scores)
            assert [repr(each.tolist()) for each in found] == [repr(each.tolist()) for each in expected]


@on_each_path
def test_integers_that_float64_cannot_tell_apart_keep_their_places(path):
    with path():
        assert ranks.place_of(torch.tensor([0]), torch.tensor([[2**60, 2**60 + 1]]))[1].tolist() == [1]


@on_each_path
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_order_of_the_best_few(path, dtype):
    for length, depth in (1, 1), (9, 9), (101, 1), (101, 5), (1300, 300):
        for scores in layouts(hard_scores((9, length), dtype, depth, has_nan=False)):
            with path():
                order, best = ranks.order_of_best(scores, depth), ranks.best_few(scores, depth)
            assert torch.equal(best, scores.topk(depth).values)
            assert torch.equal(order, scores.argsort(dim=1, descending=True, stable=True)[:, :depth])


@on_each_path
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_rankings(path, share):
    for seed, shape in enumerate([(3, 4), (150, 1001)]):
        scores = hard_scores(shape, torch.float32, seed, has_nan=False)
        scores[0] = -math.inf
        relevance = torch.rand(shape, generator=seeded(seed)).lt(share) * (1 + torch.arange(shape[1]) % 3.0)
        for kind in HitRate, NDCG:
            assert_like_torch(path, lambda kind=kind: kind([1, 3, 10, 2000], False), (scores, relevance))


@pytest.mark.slow
@on_each_path
@pytest.mark.parametrize("shape", [(5, 3), (256, 41), (3, 2, 37), (2, 3, 2801)])
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bool, torch.uint8),
        (torch.int64, torch.int64),
        (torch.bfloat16, torch.float32),
        (torch.int8,) * 2,
    ],
    ids=str,
)
def test_zeros_and_ones(path, shape, dtypes, monkeypatch):
    monkeypatch.setattr(zeros_and_ones, "_BYTES_IN_CACHE", 1 << 14)
    makers = [
        lambda **options: m.Accuracy(**options),
        lambda **options: m.Recall(average=None, **options),
        lambda **options: m.Accuracy(is_multilabel=True, **options),
        lambda **options: m.Precision(average="samples", is_multilabel=True, **options),
        lambda **options: m.MultiLabelConfusionMatrix(shape[1], **options),
    ]
    nan = math.nan if dtypes[0].is_floating_point else 1
    # What some predictions are, what some targets are, and which target is ignored.
    cases = [(0, -0.0, None), (1, 99, 99), (1, 1, 1), (nan, 0, 0), (2, 0, None), (0, 99.5, 7)]
    for seed, (prediction, target, ignored) in enumerate(cases):
        y_pred, y = torch.randint(2, (2, *shape), generator=seeded(seed))
        y_pred, y = (
            with_some(y_pred.to(dtypes[0]), [prediction], 0),
            with_some(y.to(dtypes[1]), [target] * 9, 1),
        )
        batches = [(y_pred, y), (layouts(y_pred)[seed % 3], y)]
        for make in makers:
            assert_like_torch(path, lambda make=make, i=ignored: make(ignore_index=i), *batches)


@pytest.mark.parametrize("shape", [(0, 3), (9,), (9, 1), (70, 3), (70_001, 2), (777, 3, 5), (600, 700)])
@pytest.mark.parametrize("true", [1, 255])
def test_the_count_of_a_mask(shape, true):
    """Nearly all are true, so that a byte would overflow."""
    ones = torch.rand(shape, generator=seeded(0)).lt(0.999).byte()
    assert Count.export(Count((ones * true).view(torch.bool)).add_to(None)).tolist() == ones.sum(0).tolist()


@on_each_path
def test_a_histogram_of_many_cells(path):
    cells = torch.randint(-3, 10, (100_003,), generator=seeded(0))
    counted = (cells >= 0) & (cells < 7) & torch.rand(len(cells), generator=seeded(1)).lt(0.5)
    with path():
        assert torch.equal(Histogram(cells.short(), 7, counted).add_to(None), cells[counted].bincount())
        assert torch.equal(Histogram(cells + 3, 13).add_to(None), (cells + 3).bincount())
        for outside in cells.clamp(max=6), cells.clamp(min=0):
            with pytest.raises(RuntimeError, match="out of bounds"):
                Histogram(outside, 7).add_to(None)


def test_labels_that_fit_a_byte_join_those_that_do_not():
    small, large = torch.tensor([[0, 1, 255, 1], [0, 1, 1, 255]]), torch.tensor([[256, -1, 0], [0, 255, 256]])
    for make in m.MatthewsCorrCoef, lambda: m.CohenKappa(weights="quadratic"):
        first, second = make(), make()
        first.update(tuple(small))
        second.update(tuple(large))
        assert repr(first.merge(second).compute()) == outcome(make, tuple(torch.cat([small, large], 1)))[0]


@pytest.mark.parametrize("cutoffs", [range(1, 80), [1] * 9, [2, 2, *range(30, 40), 64, 1000]])
def test_sums_up_to_many_cutoffs(cutoffs):
    rows = torch.randn(2000, 67, dtype=torch.float64, generator=seeded(0)).exp()
    expected = torch.stack([sum_each_sample(rows[:, :k]) for k in cutoffs], 1)
    assert torch.equal(sums_up_to(rows, cutoffs), expected)


@pytest.mark.parametrize("largest", [3, 10**6, 2**39, 2**50])
def test_a_sum_of_quotients_is_rounded_once(largest):
    draw = random.Random(largest).randint
    groups = [([(draw(0, largest), draw(1, largest)) for _ in range(size)], draw(1, 99)) for size in (1, 300)]
    exact = sum(Fraction(top, bottom * divisor) for pairs, divisor in groups for top, bottom in pairs)
    assert sum_of_quotients([(*np.array(pairs).T, divisor) for pairs, divisor in groups]) == float(exact)


def test_a_sum_of_quotients_midway_between_floats():
    """Thirds have no end in binary, so no number of digits shows which way this rounds."""
    numerators, denominators = np.array([2**53 + 2, 1, 2]), np.array([1, 3, 3])
    assert sum_of_quotients([(numerators, denominators, 1)]) == float(2**53 + 3) == 2**53 + 4


@pytest.mark.parametrize("count", [2, 11, 1000])
def test_even_thresholds_bin_as_a_list_of_them_does(count):
    edges = torch.arange(count, dtype=torch.float64) / (count - 1)
    scores = torch.cat(
        [edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), edges + 0.5 / (count - 1)]
    )
    scores = torch.cat([scores, torch.tensor([math.inf, -math.inf])])
    batch = scores, torch.randint(2, scores.shape, generator=seeded(0))
    even, listed = m.RocCurve(thresholds=count), m.RocCurve(thresholds=edges)
    even.update(batch)
    listed.update(batch)
    with pytest.warns(RuntimeWarning, match="outside 0 to 1"):
        assert all(map(torch.equal, even.compute(), listed.compute()))
