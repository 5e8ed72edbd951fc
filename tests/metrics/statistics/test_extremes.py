import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.metrics.statistics import Max, Min


def merged(kind, ranks):
    exports = []
    for batches in ranks:
        state = None
        for batch in batches:
            state = kind(torch.tensor(batch, dtype=torch.float64)).add_to(state)
        exports.append(kind.export(state))
    return kind.value(kind.merge(exports))


def few(strategy):
    return st.lists(strategy, min_size=1, max_size=3)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(few(few(few(st.floats(allow_nan=False)))))
def test_the_extremes_of_all_ranks_and_batches(ranks):
    everything = [value for batches in ranks for batch in batches for value in batch]
    assert (merged(Min, ranks), merged(Max, ranks)) == (min(everything), max(everything))


@pytest.mark.parametrize("kind", [Max, Min])
@pytest.mark.parametrize("order", [1, -1])
def test_order_matters_neither_to_nan_nor_to_signed_zeros(kind, order):
    for (a, b), expected in [((math.nan, math.inf)[::order], "nan"), ((0.0, -0.0)[::order], "0.0")]:
        for ranks in ([[[a, b]]], [[[a], [b]]], [[[a]], [[b]]]):
            assert repr(merged(kind, ranks)) == expected


def test_each_column_has_its_own():
    ranks = [[[[1, 5], [2, -3]]], [[[0, 4]]]]
    assert (merged(Min, ranks), merged(Max, ranks)) == ([0, -3], [2, 5])


def test_an_export_does_not_share_the_states_memory():
    state = Max(torch.tensor([4.0])).add_to(None)
    Max.export(state).zero_()
    assert Max.value(Max.export(state)) == 4
