"""What an update asks of an accelerator, where each operation is a launch. Meta tensors stand in for it."""

import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from instep import metrics
from instep.metrics import regression

import catalogue
from catalogue import seeded

MOST_OPERATIONS, ELEMENTS = 120, 2**24


def columns_of(row):
    return data if isinstance(data := row.data(), tuple) else (data,)


ROWS = [
    row
    for row in catalogue.all_rows()
    if not row.reads_values and all(isinstance(column, torch.Tensor) for column in columns_of(row))
]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        # `to` and `reshape` pass for views, but may copy.
        has_copied = isinstance(result, torch.Tensor) and func.is_view and not is_alias(result, args[0])
        if not func.is_view or has_copied:
            self.names.append(str(func))
        return result


def is_alias(tensor, other):
    return isinstance(other, torch.Tensor) and tensor.untyped_storage() is other.untyped_storage()


def update_and_fold(metric, columns):
    metric.update(tuple(columns) if len(columns) > 1 else columns[0])
    for leaf in metric._leaves() if hasattr(metric, "_leaves") else [metric]:
        for feed in leaf._rank_state.feeds:
            feed.fold_held()


def assert_few_operations(metric, *columns):
    for _ in range(2):
        with Operations() as operations:
            update_and_fold(metric, columns)
        limit = MOST_OPERATIONS * math.ceil(max(column.numel() for column in columns) / ELEMENTS)
        assert 0 < len(operations.names) <= limit


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.slow
@pytest.mark.parametrize("elements", [1000, 10**6, ELEMENTS, 3 * ELEMENTS])
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_many_samples(row, elements):
    columns = columns_of(row)
    rows = max(elements // max(column[0].numel() for column in columns), 1)
    assert_few_operations(row.build(), *(meta(rows, *each.shape[1:], dtype=each.dtype) for each in columns))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("make", [regression.R2Score, regression.PearsonCorrelation])
def test_moments_of_other_dtypes(make, dtype):
    assert_few_operations(make(), *[meta(10**6, dtype=dtype)] * 2)


PSNR, SSIM = partial(metrics.PSNR, 1), partial(metrics.SSIM, 1)
OF_VECTORS = [metrics.MeanSquaredError, metrics.MeanAbsoluteError, metrics.CosineSimilarity, PSNR]
OF_VECTORS += [partial(metrics.MeanPairwiseDistance, p) for p in (1, 2, 3, math.inf)]
OF_LOGITS = [metrics.Entropy, metrics.MutualInformation, metrics.KLDivergence, metrics.JSDivergence]


@pytest.mark.parametrize("shape", [(256, 1000), (333, 50257), (1024, 128000), (3, 151936), (8, 21, 512, 512)])
@pytest.mark.parametrize("make", OF_VECTORS + OF_LOGITS)
def test_wide_samples(make, shape):
    assert_few_operations(make(), meta(*shape), meta(*shape))


@pytest.mark.parametrize(
    "shape", [(8, 3, 256, 256), (64, 3, 224, 224), (2, 3, 1080, 1920), (32, 3, 1023, 767)]
)
def test_images(shape):
    assert_few_operations(SSIM(), meta(*shape), meta(*shape))
    assert_few_operations(metrics.Average(), meta(*shape))


@pytest.mark.parametrize("kind", [metrics.HitRate, metrics.NDCG])
def test_many_cutoffs(kind):
    assert_few_operations(kind(range(1, 101)), meta(256, 1000), meta(256, 1000))


@pytest.mark.parametrize("tokens", [40, 4096])
def test_tokens(tokens):
    assert_few_operations(metrics.Perplexity(), meta(8, 50257, tokens), meta(8, tokens, dtype=torch.int64))


class DividesAsCuda(TorchDispatchMode):
    """By a plain number, or a tensor that has no dimensions and so may be on the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        multiply = {"div": torch.mul, "div_": torch.Tensor.mul_}.get(func.overloadpacket.__name__)
        if multiply and not kwargs and not getattr(args[1], "ndim", 0):
            return multiply(args[0], 1 / float(args[1]))
        return func(*args, **(kwargs or {}))


def state_after(make, *columns):
    update_and_fold(metric := make(), columns)
    return [
        {key: table.tolist() for key, table in leaf._rank_state.snapshot(False).tables.items()}
        for leaf in (metric._leaves() if hasattr(metric, "_leaves") else [metric])
    ]


def assert_no_matter_how_it_divides(make, *columns):
    with DividesAsCuda():
        assert (torch.tensor([49.0], dtype=torch.float64) / 49).item() != 1
        as_on_cuda = state_after(make, *columns)
    assert as_on_cuda == state_after(make, *columns)


@pytest.mark.parametrize("make", [SSIM, *OF_VECTORS, *OF_LOGITS])
def test_images_have_the_same_bits_where_division_is_by_the_reciprocal(make):
    assert_no_matter_how_it_divides(make, *torch.rand(2, 40, 3, 15, 13, generator=seeded(0)))


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_every_metric_has_the_same_bits_where_division_is_by_the_reciprocal(row):
    assert_no_matter_how_it_divides(row.build, *columns_of(row))
