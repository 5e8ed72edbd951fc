"""Curves and their areas: uneven ranks, ties, extreme scores and bins."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch

from instep.distributed import world
from instep.metrics import ROC_AUC, AveragePrecision, PrecisionRecallCurve, RocCurve

from catalogue import seeded
from helpers import mine, on_device

CURVES = [ROC_AUC, AveragePrecision, RocCurve, PrecisionRecallCurve]
SCORES, LABELS = [0.9, 0.2, 0.6, 0.4, 0.7], [1, 0, 0, 1, 1]


def computed(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


def area(scores, labels, cut):
    """Rank 0 has the samples before the cut, and rank 1 any others."""
    metric, rows = ROC_AUC(), mine([slice(cut), slice(cut, None)] if world().size > 1 else [slice(None)])
    if rows and scores[rows]:
        metric.update((on_device(scores[rows]), on_device(labels[rows])))
    return metric.compute()


@pytest.mark.parametrize("cut", [3, 5], ids=["uneven", "all on rank 0"])
def test_ranks_need_not_have_equally_many_samples(ranks, cut):
    assert ranks.run(area, SCORES, LABELS, cut) == [5 / 6] * ranks.size


def test_large_logits_keep_their_order(ranks):
    assert ranks.run(area, [20.0, 23.0, 21.0, 22.0], [0, 1, 0, 1], 1) == [1.0] * ranks.size


@pytest.mark.parametrize("seed", range(8))
def test_areas_round_once(seed):
    scores, y = (torch.randint(top, (90,), generator=seeded(seed + top)) for top in (25, 2))
    positives, negatives = scores[y == 1].tolist(), scores[y == 0].tolist()
    wins = sum((p > n) + Fraction(p == n, 2) for p in positives for n in negatives)
    assert computed(ROC_AUC(), scores, y) == float(wins / len(positives) / len(negatives))
    precisions = [Fraction(int(y[scores >= p].sum()), int((scores >= p).sum())) for p in positives]
    assert computed(AveragePrecision(), scores, y) == float(sum(precisions) / len(positives))


def test_extreme_scores():
    assert computed(ROC_AUC(), [-math.inf, -math.inf, 1e308, math.inf], [0, 1, 0, 1]) == 5 / 8
    assert computed(ROC_AUC(), [1.0, 1.0 + 2**-52], [0, 1]) == 1
    assert computed(ROC_AUC(), [2**24, 2**24 + 1], [0, 1]) == 1


@pytest.mark.parametrize("zeros", [[0.0, -0.0], [-0.0, 0.0]])
def test_the_two_zeros_tie(zeros):
    assert str(computed(RocCurve(), zeros, [0, 1]).thresholds.tolist()) == "[inf, 0.0]"


def test_batches_may_differ_in_dtype():
    metric = ROC_AUC()
    metric.update((torch.tensor(SCORES[:2]).half(), torch.tensor(LABELS[:2]).bool()))
    assert computed(metric, SCORES[2:], LABELS[2:]) == 5 / 6


def test_curves_name_their_parts():
    assert computed(RocCurve(), SCORES, LABELS)._fields == ("fpr", "tpr", "thresholds")
    assert computed(PrecisionRecallCurve(), SCORES, LABELS)._fields == ("precision", "recall", "thresholds")


def test_one_kind_of_target_warns():
    with pytest.warns(RuntimeWarning, match="ROC_AUC has no negative targets$"):
        assert math.isnan(computed(ROC_AUC(), [0.5], [1]))
    with pytest.warns(RuntimeWarning, match="no positive targets for 1 of its classes, such as 2"):
        assert computed(AveragePrecision(), [[1, 0, 0], [0, 1, 0]], [0, 1]) == 2 / 3
    with pytest.warns(RuntimeWarning, match="no positive targets"):
        assert computed(RocCurve(), [0.5], [0]).tpr.isnan().all()
    with pytest.warns(RuntimeWarning, match="no positive targets"):
        assert computed(PrecisionRecallCurve(), [0.5], [0]).recall.tolist() == [1, 0]


@pytest.mark.parametrize("thresholds", [None, 3])
@pytest.mark.parametrize("kind", CURVES)
def test_a_nan_score_is_no_number(kind, thresholds):
    with pytest.warns(RuntimeWarning, match="predictions of NaN: 1 on rank 0"):
        result = computed(kind(thresholds=thresholds), [math.nan, *SCORES], [0, *LABELS])
    assert np.isnan(np.hstack(result) if isinstance(result, tuple) else result).all()


@pytest.mark.parametrize(
    ("y_pred", "y", "message"),
    [
        ([0.1, 0.2], [0, 2], "targets other than 0 and 1, such as 2"),
        ([0.1, 0.2], [1, 0.5], "targets other than 0 and 1, such as 0.5"),
        ([0.1, 0.2], torch.tensor([1, 255], dtype=torch.uint8), "such as 255"),
        ([0.1, 0.2, 0.3], [-1, 0, 1], "targets of both 0 and -1"),
        ([[0.1, 0.2]], [2], "targets outside 0 to 1, such as 2"),
    ],
)
def test_a_bad_target_raises_at_compute(y_pred, y, message):
    with pytest.raises(ValueError, match=message):
        computed(ROC_AUC(), y_pred, y)


@pytest.mark.parametrize(
    ("kind", "y_pred", "y"),
    [
        (RocCurve, (4, 2), (4, 2)),
        (PrecisionRecallCurve, (4, 2), (4,)),
        (ROC_AUC, (4,), (4, 2)),
        (ROC_AUC, (4,), (5,)),
        (ROC_AUC, (4, 3), (4, 2)),
        (ROC_AUC, (4, 0), (4, 0)),
        (AveragePrecision, (4, 2, 2), (4, 2, 2)),
    ],
)
def test_a_wrong_shape_raises_at_update(kind, y_pred, y):
    with pytest.raises(ValueError, match="must have the shape"):
        kind().update((torch.zeros(y_pred), torch.zeros(y)))


def test_bins_keep_constant_memory():
    def saved_bytes(repeats):
        metric = ROC_AUC(thresholds=11)
        assert computed(metric, SCORES * repeats, LABELS * repeats) == 5 / 6
        return len(pickle.dumps(metric.state_dict()))

    assert saved_bytes(10_000) < saved_bytes(1) + 100


@pytest.mark.parametrize("kind", [ROC_AUC, AveragePrecision])
def test_counts_in_bins_may_outgrow_an_int64_when_multiplied(kind):
    metric = kind(thresholds=11)
    expected, state = computed(metric, SCORES, LABELS), metric.state_dict()
    for table in state["content"]["tables"].values():
        table *= 10**12
    metric.load_state_dict(state)
    assert metric.compute() == expected


def test_even_bins_warn_of_logits_but_given_ones_take_them():
    with pytest.warns(RuntimeWarning, match="scores outside 0 to 1.* such as 23: 2 on rank 0"):
        assert computed(ROC_AUC(thresholds=100), [20.0, 23.0], [0, 1]) == 0.5
    assert computed(ROC_AUC(thresholds=torch.arange(-30, 30)), [20.0, 23.0], [0, 1]) == 1


def test_a_state_loads_only_with_the_same_thresholds():
    metric = ROC_AUC(thresholds=torch.tensor([0.25, 0.5]))
    expected, same = computed(metric, SCORES, LABELS), ROC_AUC(thresholds=[0.25, 0.5])
    same.load_state_dict(metric.state_dict())
    assert same.compute() == expected
    with pytest.raises(ValueError, match=r"had thresholds=\[0.25, 0.5\]"):
        ROC_AUC(thresholds=np.array([0.25, 0.75])).load_state_dict(metric.state_dict())


@pytest.mark.parametrize("thresholds", [1, True, 0.5, "5", [], [0.5, 0.5], [0.7, 0.2], [math.nan], [[0.5]]])
def test_bad_thresholds(thresholds):
    with pytest.raises((TypeError, ValueError), match=r"threshold.* must be"):
        ROC_AUC(thresholds=thresholds)
