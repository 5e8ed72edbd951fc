"""HitRate and NDCG: ties, users without a relevant item, and bad input."""

import math

import pytest
import torch
from ignite.exceptions import NotComputableError

from instep.metrics.rec_sys import NDCG, HitRate
from instep.metrics.statistics import Sum

from catalogue import seeded

both = pytest.mark.parametrize("kind", [HitRate, NDCG])


def computed(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


@pytest.mark.parametrize("score", [1.0, -math.inf])
def test_of_equal_scores_the_first_comes_first(score):
    scores, y = [[score] * 40], [[0, 0, 1] + [0] * 37]
    assert computed(HitRate([2, 3, 50]), scores, y) == [0, 1, 1]
    assert computed(NDCG([2, 3, 50]), scores, y) == [0, 0.5, 0.5]


def test_ndcg_has_the_same_bits_wherever_a_user_sits_in_a_batch():
    scores, y = (torch.rand(300, 5, generator=seeded(seed), dtype=torch.float64) * 5 for seed in (0, 1))
    together, apart = NDCG([1, 5]), NDCG([1, 5])
    together.update((scores, y))
    for user in zip(scores.split(1), y.split(1), strict=True):
        apart.update(user)
        state = apart.state_dict()
    # The exact sums show a difference in the last bit of one user, which their mean would round away.
    sums = [each["content"]["tables"]["shares:Sum"] for each in (together.state_dict(), state)]
    assert together.compute() == apart.compute()
    assert Sum.value(sums[0].numpy()) == Sum.value(sums[1].numpy())


def test_the_threshold_is_compared_in_the_dtype_of_the_relevances():
    assert computed(NDCG(1, relevance_threshold=0.7), [[1, 0]], torch.tensor([[0.7, 0.0]])) == [1]


@both
def test_users_without_a_relevant_item(kind):
    metric = kind(1)
    with pytest.raises(NotComputableError):
        computed(metric, [[2, 1]], [[0, 0]])
    assert (computed(metric, [[2, 1]], [[1, 0]]), metric.num_samples) == ([1], 1)
    assert computed(kind(1, ignore_zero_hits=False), [[2, 1], [2, 1]], [[0, 0], [1, 0]]) == [0.5]


@both
def test_batches_may_have_different_numbers_of_items(kind):
    metric = kind(1)
    metric.update(([[5]], [[1]]))
    assert computed(metric, [[3, 2, 1]], [[0, 1, 0]]) == [0.5]


@both
@pytest.mark.parametrize(("y_pred", "y"), [([[math.nan, 1]], [[1, 0]]), ([[2, 1]], [[1, math.nan]])])
def test_a_nan_is_no_number(kind, y_pred, y):
    with pytest.warns(RuntimeWarning, match="NaN: 1 on rank 0"):
        assert math.isnan(computed(kind(1), y_pred, y)[0])


def test_a_gain_that_overflows_raises():
    with pytest.raises(ValueError, match="relevances of infinite gain, such as 2000"):
        computed(NDCG(1), [[2, 1]], [[2000, 0]])


@both
@pytest.mark.parametrize(
    ("y_pred", "y"), [((4,), (4,)), ((4, 3), (4, 2)), ((4, 0), (4, 0)), ((4, 3, 1),) * 2]
)
def test_a_wrong_shape_raises_at_update(kind, y_pred, y):
    with pytest.raises(ValueError, match=r"\(users, items\)"):
        kind(1).update((torch.zeros(y_pred), torch.zeros(y)))


@both
@pytest.mark.parametrize("top_k", [0, [], [1, -1], 1.5, "1"])
def test_bad_cutoffs(kind, top_k):
    with pytest.raises((TypeError, ValueError), match="top_k must"):
        kind(top_k)
