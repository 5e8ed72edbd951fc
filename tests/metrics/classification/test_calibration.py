import math
import pickle
from collections import defaultdict
from fractions import Fraction
from unittest import mock

import pytest
import torch
from ignite.exceptions import NotComputableError
from torchmetrics.functional import calibration_error

from instep.distributed import world
from instep.metrics import Accuracy, CalibrationError, MetricGroup
from instep.metrics.statistics import sums_by_bin
from instep.metrics.statistics.sums_by_bin import SumByBin

from catalogue import seeded
from helpers import error_of, on_device


def computed(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
@pytest.mark.parametrize(("task", "shape"), [("binary", (60, 5)), ("multiclass", (60, 4, 5))])
def test_agrees_with_torchmetrics(task, shape, norm, from_logits):
    logits = 2 * torch.randn(shape, generator=seeded(0))
    p = logits.sigmoid() if task == "binary" else logits.softmax(1)
    y = torch.randint(-1, 2 if task == "binary" else 4, (60, 5), generator=seeded(1))
    expected = calibration_error(p, y, task, n_bins=7, norm=norm, num_classes=4, ignore_index=-1)
    metric = CalibrationError(7, norm, from_logits=from_logits, ignore_index=-1)
    assert computed(metric, logits if from_logits else p, y) == pytest.approx(expected.item(), abs=1e-6)
    assert metric.num_samples == (y != -1).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_edge_starts_a_bin_and_1_has_its_own(dtype):
    # Gaps have alternating signs, so two in one bin would cancel.
    p, y = (torch.arange(11, dtype=torch.float64) / 10).to(dtype), torch.arange(11) % 2
    expected = sum(abs(Fraction(each) - true) for each, true in zip(p.tolist(), y.tolist(), strict=True)) / 11
    assert computed(CalibrationError(10), p, y) == float(expected)
    assert calibration_error(p.float(), y, "binary", n_bins=10).item() == pytest.approx(expected)


@pytest.mark.parametrize("is_on_host", [True, False])
def test_sums_by_bin_are_exact(is_on_host):
    values = torch.rand(500, dtype=torch.float64, generator=seeded(0)) ** torch.arange(500).remainder(200)
    values[:4] = torch.tensor([0, 1, 5e-324, 1 - 2**-53], dtype=torch.float64)
    bins, expected = torch.randint(6, (500,), generator=seeded(1)), defaultdict(Fraction)
    for value, place in zip(values.tolist(), bins.tolist(), strict=True):
        expected[place] += 100 * Fraction(value)
    with mock.patch.object(sums_by_bin, "is_on_host", lambda tensor: is_on_host):
        assert SumByBin(values.repeat(100), bins.repeat(100), 7).total() == [expected[i] for i in range(7)]


def test_the_state_does_not_grow():
    metric, sizes = CalibrationError(), []
    for count in (1000, 50_000):
        metric.update((torch.rand(count, generator=seeded(0)), torch.ones(count)))
        sizes.append(len(pickle.dumps(metric.state_dict())))
    assert sizes[1] < 1.01 * sizes[0]


def test_logits_are_never_guessed(ranks):
    def job():
        logits = [0.5, 2.5 if world().rank == world().size - 1 else 0.5]
        return error_of(computed, CalibrationError(), on_device(logits), on_device([0, 1]))

    error = f"(logits need from_logits=True), such as 2.5: 1 on rank {ranks.size - 1}"
    assert all(error in each for each in ranks.run(job))
    assert computed(CalibrationError(from_logits=True), [0.0, 0.0], [1, 1]) == 1 / 2


@pytest.mark.parametrize(
    ("y_pred", "y", "message"),
    [
        ([[0.5, -0.25]], [0], "probabilities outside 0 to 1 .*, such as -0.25"),
        ([[1.5, 0.25]], [0], "probabilities outside 0 to 1 .*, such as 1.5"),
        ([math.inf], [0], "probabilities outside 0 to 1 .*, such as inf"),
        ([0.5], [2], "targets other than the classes 0 to 1, such as 2"),
        ([0.5], [0.5], "targets other than the classes 0 to 1, such as 0.5"),
        ([[0.5, 0.25, 0.25]], [-100], "targets other than the classes 0 to 2, such as -100"),
    ],
)
def test_a_bad_value_raises_at_compute(y_pred, y, message):
    with pytest.raises(ValueError, match=message):
        computed(CalibrationError(), y_pred, y)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
@pytest.mark.parametrize(
    ("y_pred", "from_logits"),
    [([math.nan], False), ([[0.5, math.nan]], False), ([math.nan], True), ([[-math.inf] * 2], True)],
)
def test_a_prediction_without_a_probability_spoils_the_result(y_pred, from_logits, norm):
    with pytest.warns(RuntimeWarning, match="without a probability.*: 1 on rank 0"):
        assert math.isnan(computed(CalibrationError(norm=norm, from_logits=from_logits), y_pred, [0]))


@pytest.mark.parametrize(("shape", "class_dim"), [((40,), 1), ((2, 20), 1), ((2, 20), -1)])
def test_one_hot_targets_do_not_pass_for_binary_ones_in_silence(shape, class_dim):
    y = torch.eye(3)[torch.randint(3, shape, generator=seeded(0))].movedim(-1, class_dim)
    with pytest.warns(RuntimeWarning, match=rf"look one-hot.*argmax\({class_dim}\)"):
        computed(CalibrationError(class_dim=class_dim), y / 2, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [torch.eye(3), torch.ones(40, 1), torch.ones(40, 3).tril()])
def test_several_binary_targets_for_each_sample_are_sound(y):
    assert computed(CalibrationError(), y, y) == 0


def test_extreme_logits_are_certain():
    assert (
        computed(CalibrationError(from_logits=True), [-math.inf, -1e4, 1e4, math.inf], [0, 0, 1, 0]) == 1 / 4
    )
    assert computed(CalibrationError(from_logits=True), [[-math.inf, 3.0], [1e4, 0.0]], [1, 1]) == 1 / 2


def test_anything_may_be_predicted_for_an_ignored_target():
    assert computed(CalibrationError(ignore_index=-1), [0.75, 7, math.nan], [1, -1, -1]) == 1 / 4
    with pytest.raises(NotComputableError):
        computed(CalibrationError(ignore_index=-1), [0.5], [-1])


def test_many_scores_beside_accuracy_in_a_group():
    logits, y = torch.zeros(200, 256, dtype=torch.bfloat16), torch.arange(200) % 2
    members = {"accuracy": Accuracy(), "logits": CalibrationError(from_logits=True), "p": CalibrationError()}
    assert computed(MetricGroup(members), logits, y) == {"accuracy": 0.5, "logits": 0.5 - 1 / 256, "p": 0.5}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_bins": 0}, ValueError, "n_bins must be at least 1"),
        ({"n_bins": 10**9}, ValueError, "n_bins must be at most"),
        ({"n_bins": 2.5}, TypeError, "n_bins must be an integer"),
        ({"norm": "l3"}, ValueError, "norm must be one of"),
        ({"from_logits": "auto"}, ValueError, "from_logits must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        CalibrationError(**options)
