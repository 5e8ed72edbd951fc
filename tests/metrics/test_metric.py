"""The base class in one process: inputs, modes, the engine, and saved states."""

import pickle
from pathlib import Path

import ignite.metrics
import numpy as np
import pytest
import torch
from ignite.engine import Engine, create_supervised_evaluator

from instep.metrics import Accuracy, Loss, MeanAbsoluteError, MeanSquaredError, Metric, MetricGroup
from instep.metrics.statistics import Count, Histogram, Max, Samples, Sum, Suspect

PAIR = torch.tensor([1.0, 2.0]), torch.tensor([2.0, 5.0])


class Everything(Metric):
    """Has one statistic of each kind."""

    def terms(self, batch):
        return {
            "errors": Sum(batch.error),
            "over": Count(batch.error > 1),
            "targets": Histogram(batch.y.long(), 6),
            "worst": Max(batch.error),
            "kept": Samples(batch.y),
            "large": Suspect(batch.y > 4, "large targets", batch.y),
        }

    def formula(self, total):
        return total.errors, total.over, total.targets.tolist(), total.worst, total.kept[0].tolist()


def fed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric


def attached(metric, *outputs, **options):
    engine = Engine(lambda _, output: output)
    metric.attach(engine, "result", **options)
    return engine.run(outputs).metrics["result"]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "output",
    [
        PAIR,
        list(PAIR),
        {"y_pred": PAIR[0], "y": PAIR[1], "x": None},
        ([1, 2], [2.0, 5.0]),
        (list(PAIR[0]), [2, 5]),
        (list(PAIR[0][:, None]), list(PAIR[1])),
        ([torch.ones(1), torch.ones(2)], [torch.full((1,), 2.0), torch.full((2,), 2.5)]),
        (np.array([1, 2]), np.array([2, 5], np.float16)),
        (PAIR[0].bfloat16(), PAIR[1].byte()),
        (PAIR[0].clone().requires_grad_() * 1, PAIR[1].as_subclass(Tagged)),
    ],
    ids=range(10),
)
def test_takes_many_forms_of_output(output):
    assert attached(MeanAbsoluteError(), output) == 2


def test_python_floats_are_not_rounded_to_float32():
    assert fed(MeanAbsoluteError(), ([0.0], [0.1])).compute() == 0.1


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (PAIR[0], r"Expected the pair \(y_pred, y\), got a tensor of shape \(2,\)"),
        ((torch.ones(2), torch.ones(3)), r"same shape, got \(2,\) and \(3,\)"),
        ((torch.ones(0), torch.ones(3)), r"same shape, got \(0,\) and \(3,\)"),
        ((torch.ones(2, 3, 4), torch.ones(2, 4, 3)), "same shape"),
        ((torch.tensor(1.0), torch.tensor(1.0)), "y_pred must have a batch dimension"),
        ((["a"], [1]), "y_pred must be a tensor, or a list of numbers or tensors"),
        ((torch.ones(1, dtype=torch.complex64), torch.ones(1)), "real numbers, got torch.complex64"),
    ],
)
def test_a_bad_batch_raises_at_once_and_changes_nothing(output, message):
    metric = fed(MeanAbsoluteError(), PAIR)
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=message):
            metric.update(output)
    assert (fed(metric, PAIR).compute(), metric.num_samples) == (2, 4)


def test_the_number_of_classes_may_change_only_after_a_reset():
    metric = fed(Accuracy(), (torch.eye(3), [0, 1, 2]))
    with pytest.raises(ValueError, match="has had 3 classes so far, but this batch has 4 classes"):
        metric.update((torch.eye(4), [0, 1, 2, 2]))
    metric.reset()
    assert fed(metric, (torch.eye(4), [0, 1, 2, 2])).compute() == 3 / 4


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
@pytest.mark.filterwarnings("ignore:.*large targets")
def test_the_callers_mode_makes_no_difference(mode):
    metric = Everything()
    with mode():
        fed(metric, tuple(tensor.clone() for tensor in PAIR)).compute()
    assert fed(metric, PAIR).compute() == (8, 2, [0, 0, 2, 0, 0, 2], 3, [2, 2, 5, 5])


def test_more_updates_than_the_buffer_holds():
    metric = fed(
        MeanAbsoluteError(), *((torch.zeros(1 + i % 2), torch.full((1 + i % 2,), 3.0)) for i in range(700))
    )
    assert (metric.compute(), metric.num_samples) == (3, 1050)


def test_works_in_a_supervised_evaluator_and_starts_each_run_afresh():
    metrics = {"accuracy": Accuracy(), "loss": Loss(torch.nn.functional.nll_loss)}
    evaluator = create_supervised_evaluator(torch.nn.Identity(), metrics)
    evaluator.run([(torch.eye(2), torch.tensor([1, 0]))])
    results = evaluator.run([(torch.eye(2), torch.tensor([0, 0]))]).metrics
    assert results == {"accuracy": 0.5, "loss": -0.5}
    assert {type(value) for value in results.values()} == {float}


def test_usages_and_detach():
    assert attached(MeanAbsoluteError(), PAIR, ([0], [7]), usage="batch_wise") == 7
    engine, metric = Engine(lambda _, output: output), MeanAbsoluteError()
    metric.attach(engine, "mae")
    assert metric.is_attached(engine)
    metric.detach(engine)
    assert engine.run([PAIR]).metrics == {}


def test_a_typo_is_an_error_and_a_metric_is_not_iterable():
    with pytest.raises(AttributeError, match="no attribute 'comptue'"):
        Accuracy().comptue()
    with pytest.raises(TypeError):
        list(Accuracy())


def test_a_metric_pickles_with_its_samples():
    group = fed(MetricGroup({"mae": MeanAbsoluteError(), "mse": MeanSquaredError()}), PAIR)
    assert fed(pickle.loads(pickle.dumps(group)), ([0], [2])).compute() == {"mae": 2, "mse": 14 / 3}


def test_a_state_of_version_1_loads():
    state = torch.load(Path(__file__).with_name("state_v1.pt"), weights_only=True)
    metric = Everything()
    metric.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="large targets, such as 5: 1 on rank 0"):
        assert fed(metric, ([0], [1])).compute() == (5, 1, [0, 1, 1, 0, 0, 1], 3, [1, 2, 5])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: MeanSquaredError().state_dict(), "cannot load the state of MeanSquaredError"),
        (lambda: MeanAbsoluteError(divide_by="elements").state_dict(), "had divide_by='elements'"),
        (lambda: MeanAbsoluteError().state_dict() | {"instep_metric_version": 2}, "has version 2"),
        (lambda: {"_sum": 1}, "no instep metric saved it"),
    ],
)
def test_a_foreign_state_is_refused_and_nothing_is_lost(state, message):
    metric = fed(MeanAbsoluteError(), PAIR)
    with pytest.raises(ValueError, match=message):
        metric.load_state_dict(state())
    assert metric.compute() == 2


def test_works_inside_ignites_own_containers():
    def build():
        return ignite.metrics.MetricGroup(
            {"twice": ignite.metrics.MetricsLambda(lambda x: 2 * x, MeanAbsoluteError())}
        )

    resumed = build()
    resumed.load_state_dict(fed(build(), PAIR).state_dict())
    assert fed(resumed, ([0], [5])).compute() == {"twice": 6}
    assert attached(ignite.metrics.RunningAverage(MeanAbsoluteError(), alpha=0.5), PAIR, ([0], [4])) == 3


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.bool, torch.float8_e4m3fn])
def test_rare_dtypes(dtype):
    output = torch.zeros(2, 3).to(dtype), torch.ones(2, 3).to(dtype)
    assert fed(MeanAbsoluteError(), output, output).compute() == 3


def test_samples_that_a_failed_fold_lost_are_never_passed_over():
    metric = fed(Everything(), ([0], [1]))
    metric.compute()
    fed(metric, ([0], [2]), ([0], [99]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        metric.compute()
    with pytest.raises(RuntimeError, match=r"Everything lost samples to RuntimeError.*until it is reset"):
        metric.compute()
    metric.reset()
    assert fed(metric, ([0], [3])).compute()[0] == 3
