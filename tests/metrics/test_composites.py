"""MetricGroup, MetricsLambda and arithmetic."""

from dataclasses import dataclass

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine

from instep.metrics import (
    Accuracy,
    Loss,
    MeanAbsoluteError,
    MeanSquaredError,
    Metric,
    MetricGroup,
    MetricsLambda,
)
from instep.metrics.inputs import Inputs
from instep.metrics.statistics import Sum

PAIR = torch.tensor([1.0, 2.0]), torch.tensor([2.0, 5.0])


def run(outputs, **metrics):
    engine = Engine(lambda _, output: output)
    for name, metric in metrics.items():
        metric.attach(engine, name)
    return engine.run(outputs).metrics


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a + b - 1,
        lambda a, b: 3 - a * b,
        lambda a, b: 7 / a + b / 2,
        lambda a, b: b // a + b % a + 7 // a + 7 % a,
        lambda a, b: abs(-a) ** b + 2**a,
    ],
)
def test_arithmetic_is_that_of_the_results(formula):
    metric = formula(MeanAbsoluteError(), MeanSquaredError())
    assert isinstance(metric, Metric)
    assert run([PAIR], result=metric)["result"] == formula(2.0, 5.0)


def test_an_operand_is_updated_once_however_often_it_is_used():
    mae = MeanAbsoluteError()
    assert run([PAIR], mae=mae, square=mae * mae) == {"mae": 2, "square": 4}
    assert mae.num_samples == 2
    by_hand = mae + mae
    by_hand.update(PAIR)
    assert (by_hand.compute(), by_hand.num_samples) == (4, 4)


def test_tensor_methods_and_indices_make_metrics():
    vector = MetricsLambda(lambda a, scale: torch.tensor([a, a * scale]), MeanAbsoluteError(), scale=3)
    assert run([PAIR], mean=vector.mean(), last=vector[-1].item()) == {"mean": 4, "last": 6}


def test_ignites_metrics_can_be_operands_and_members():
    group = MetricGroup({"ours": MeanAbsoluteError(), "theirs": ignite.metrics.MeanSquaredError()})
    results = run([PAIR], group=group, sum=MeanAbsoluteError() + ignite.metrics.MeanSquaredError())
    assert results == {"ours": 2, "theirs": 5, "group": {"ours": 2, "theirs": 5}, "sum": 7}


def test_members_share_the_batch():
    batches = []

    class Spy(Metric):
        def terms(self, batch):
            batches.append(batch)
            return {"sum": Sum(batch.error)}

        def formula(self, total):
            return total.sum

    assert run([PAIR] * 3, group=MetricGroup({"a": Spy(), "b": Spy()}))["group"] == {"a": 12, "b": 12}
    assert len(batches) == 2
    assert batches[0] is batches[1]


@pytest.mark.parametrize("slots", [(), ("separator",)])
def test_members_whose_inputs_differ_in_a_plain_attribute_read_for_themselves(slots):
    class Pieces(Inputs):
        __slots__ = slots

        def __init__(self, separator):
            self.separator = separator

        def unpack(self, output):
            return (torch.tensor([float(len(text.split(self.separator))) for text in output]),)

    class Total(Metric):
        def __init__(self, separator):
            self.inputs = Pieces(separator)
            super().__init__()

        def terms(self, batch):
            return {"pieces": Sum(batch.tensors[0])}

        def formula(self, total):
            return total.pieces

    group = MetricGroup({"words": Total(" "), "clauses": Total(",")})
    group.update(["one two, three"])
    assert group.compute() == {"words": 3, "clauses": 2}


def test_each_member_owns_its_state():
    mae, mse = MeanAbsoluteError(), MeanSquaredError()
    group = MetricGroup({"mae": mae, "mse": mse})
    group.update(PAIR)
    mae.reset()
    group.update(([0], [8]))
    assert mse.compute() == 74 / 3
    mae.update(([0], [2]))
    assert group.compute() == {"mae": 5, "mse": 74 / 3}


def test_members_keep_their_transforms_and_overrides():
    class Percent(MeanAbsoluteError):
        def update(self, output):
            super().update((output[0], output[1] + 1))

        def compute(self):
            return 100 * super().compute()

    group = MetricGroup(
        {"percent": Percent(), "doubled": MeanAbsoluteError(lambda pair: (pair[0] * 2, pair[1]))}
    )
    assert run([PAIR], group=group)["group"] == {"percent": 300, "doubled": 0.5}


def test_a_batch_that_one_member_refuses_reaches_none():
    group = MetricGroup({"mae": MeanAbsoluteError(), "accuracy": Accuracy()})
    group.update(([1, 0], [1, 1]))
    with pytest.raises(ValueError, match="must have the shapes"):
        group.update((torch.ones(1, 2, 3), torch.ones(1, 6)))
    assert group.compute() == {"mae": 0.5, "accuracy": 0.5}


def test_a_group_takes_only_metrics():
    with pytest.raises(TypeError, match="metrics must be a dict of names and metrics"):
        MetricGroup({"mae": MeanAbsoluteError})


def test_a_batch_that_one_operand_refuses_reaches_none():
    both = MeanAbsoluteError() + Accuracy()
    both.update(([1, 0], [1, 1]))
    with pytest.raises(ValueError, match="must have the shapes"):
        both.update((torch.ones(1, 2, 3), torch.ones(1, 6)))
    assert both.compute() == 1


def test_a_loss_in_a_group_gets_its_arguments():
    loss = Loss(lambda y_pred, y, scale=1: scale * (y - y_pred).mean())
    output = {"y_pred": PAIR[0], "y": PAIR[1], "criterion_kwargs": {"scale": 5}}
    assert run([output], group=MetricGroup({"loss": loss, "mae": MeanAbsoluteError()}))["group"] == {
        "loss": 10,
        "mae": 2,
    }


def test_a_transform_need_not_be_hashable():
    @dataclass
    class Pick:
        key: str

        def __call__(self, output):
            return output[self.key]

    assert run([{"pair": PAIR}], group=MetricGroup({"mae": MeanAbsoluteError(Pick("pair"))}))["mae"] == 2


def test_a_member_that_is_also_attached_outside_its_group_is_an_error():
    mae = MeanAbsoluteError()
    with pytest.raises(ValueError, match="MeanAbsoluteError would count each batch twice"):
        run([PAIR], group=MetricGroup({"mae": mae}), percent=100 * mae)
