import math

import numpy as np
import pytest
import torch

from instep.metrics.statistics import row_order

from catalogue import seeded
from kernel_paths import with_kernels, without_kernels

ODD_FLOATS = [0.0, -0.0, math.inf, -math.inf, 5e-324, -1e-45, 1.0, 1.0 + 2**-52]


def by_lexsort(columns):
    keys = []
    for column in columns:
        if column.is_floating_point():
            bits = column.double().view(torch.int64)
            column = torch.where(bits < 0, bits ^ (2**63 - 1), bits)
        keys += list(column.reshape(len(column), -1).numpy().T)
    return [column[torch.from_numpy(np.lexsort(keys[::-1]))] for column in columns]


def draw(random, rows):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    shape = rows, *pick((), (), (), (1,), (3,), (2, 2))
    dtype = pick(torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16, None, None)
    if dtype is None:
        values = torch.from_numpy(
            random.integers(*pick((0, 2), (-5, 5), (-(2**31), 2**31), (-(2**63), 2**63)), shape)
        )
        values = values.to(pick(torch.int64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool))
    else:
        odd = random.choice(ODD_FLOATS + pick([], [], [math.nan, -math.nan]), shape)
        values = np.where(random.random(shape) < pick(0, 0.03, 0.1, 1), odd, random.normal(size=shape))
        values = torch.from_numpy(values).to(dtype)
    return pick(values, values.repeat_interleave(2, 0)[::2])


def bits(column):
    return column.dtype, column.shape, column.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    ("count", "path"), [(1, without_kernels), (2, without_kernels), (2, with_kernels), (3, without_kernels)]
)
def test_the_order_is_that_of_lexsort(count, path, monkeypatch):
    monkeypatch.setattr(row_order, "_ROWS_IN_CACHE", 300)
    random = np.random.default_rng(count)
    for _ in range(200):
        rows = int(random.choice([2, 512, 1025]))
        columns = [draw(random, rows) for _ in range(count)]
        before = [*map(bits, columns)]
        with path():
            found = row_order.sorted_rows(columns)
        assert [*map(bits, found)] == [*map(bits, by_lexsort(columns))]
        assert [*map(bits, columns)] == before


def test_unsigned_integers_beyond_the_signed():
    values = torch.randint(-(2**63), 2**63 - 1, (600,), generator=seeded(0)).view(torch.uint64)
    assert row_order.sorted_rows([values])[0].tolist() == sorted(values.tolist())
