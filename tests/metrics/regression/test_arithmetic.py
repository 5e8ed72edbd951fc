"""Inputs on which floating-point totals go wrong, dealt over the ranks."""

import math
from fractions import Fraction

import pytest
import torch

from instep.distributed import world
from instep.metrics import MeanAbsoluteError, MeanSquaredError
from instep.metrics.regression import FractionalBias, MeanNormalizedBias, PearsonCorrelation, R2Score

from catalogue import seeded
from helpers import error_of, on_device


def dealt(kind, y_pred, y, dtype=torch.float32, batch_size=1 << 20):
    """The result when sample k goes to rank k mod size."""
    metric = kind()
    shares = (torch.as_tensor(side, dtype=dtype)[world().rank :: world().size] for side in (y_pred, y))
    for batch in zip(*(share.split(batch_size) for share in shares), strict=True):
        metric.update(tuple(map(on_device, batch)))
    return metric.compute()


@pytest.mark.parametrize(("offset", "dtype"), [(10_000, torch.float32), (10**15, torch.float64)])
def test_a_large_mean_does_not_cancel(ranks, offset, dtype):
    y_pred, y = ([offset + value for value in side] for side in ([1, 2, 3, 4], [1, 3, 2, 4]))
    assert ranks.run(dealt, PearsonCorrelation, y_pred, y, dtype) == [0.8] * ranks.size
    assert ranks.run(dealt, R2Score, y_pred, y, dtype) == [0.6] * ranks.size


def test_bfloat16_counts_past_256(ranks):
    assert ranks.run(dealt, MeanAbsoluteError, [0] * 257, [1] * 257, torch.bfloat16) == [1] * ranks.size


def test_float16_does_not_overflow(ranks):
    errors, repeats = [1 - 2**-10, 1 + 2**-9], 50_000
    y = torch.tensor(errors).repeat(repeats)
    expected = float(sum(Fraction(error) ** 2 for error in errors) / 2)
    assert ranks.run(dealt, MeanSquaredError, 0 * y, y, torch.float16) == [expected] * ranks.size


def test_one_mean_squared_error_at_any_batch_size(ranks):
    y_pred, y = torch.randn(2, 10_000, generator=seeded(0))
    errors = (y.double() - y_pred.double()).tolist()
    expected = float(sum(Fraction(error * error) for error in errors) / len(errors))
    for batch_size in (1, 7, 64):
        assert (
            ranks.run(dealt, MeanSquaredError, y_pred, y, torch.float32, batch_size)
            == [expected] * ranks.size
        )


@pytest.mark.parametrize(
    ("y_pred", "y", "dtype", "expected"),
    [
        pytest.param(
            [2, 2], [1, 3], torch.float32, float((Fraction(-2 / 3) + Fraction(2 / 5)) / 2), id="plain"
        ),
        pytest.param([0, 1], [0, 3], torch.float16, 0.5, id="a pair of zeros"),
        pytest.param([30_000], [40_000], torch.float16, 2 / 7, id="a sum beyond float16"),
    ],
)
def test_fractional_bias(ranks, y_pred, y, dtype, expected):
    assert ranks.run(dealt, FractionalBias, y_pred, y, dtype) == [expected] * ranks.size
    assert not any(ranks.warnings)


def test_fractional_bias_of_opposites_is_infinite(ranks):
    with pytest.warns(RuntimeWarning, match="pairs with y = -y_pred, whose bias is infinite: 1 on rank 0"):
        assert ranks.run(dealt, FractionalBias, [-1, 2], [1, 2]) == [math.inf] * ranks.size
    assert all(ranks.warnings)


def test_a_target_of_zero_on_one_rank_raises_on_all(ranks):
    for error in ranks.run(error_of, dealt, MeanNormalizedBias, [1, 1], [2, 0]):
        assert error.startswith("ValueError: MeanNormalizedBias was given targets of 0")
        assert f"1 on rank {1 % ranks.size}" in error
