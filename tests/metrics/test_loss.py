import math
from fractions import Fraction
from functools import partial

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine
from scipy import special
from torch.nn import functional

from instep.distributed import world
from instep.metrics import Loss, MetricGroup

from catalogue import exact_mean, seeded
from helpers import error_of, mine

SCORES = torch.randn(12, 3, generator=seeded(0), dtype=torch.float64)
LABELS = torch.tensor([0, -100, 2, 1, -100, -100, -100, -100, 1, 1, -100, 0])
Y_PRED, Y = torch.randn(2, 12, 3, generator=seeded(1))


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def attached(metric, *outputs):
    engine = Engine(lambda _, output: output)
    metric.attach(engine, "loss")
    return engine.run(outputs).metrics["loss"]


def batches(size, *columns):
    return list(zip(*(column.split(size) for column in columns), strict=True))


def my_batches(size, *columns):
    dealt = batches(size, *columns)[world().rank :: world().size]
    return [tuple(tensor.to(world().device) for tensor in batch) for batch in dealt]


def counted(y):
    return (y != -100).sum()


def weighted_mean(means, weights):
    return float(sum(Fraction(m) * w for m, w in zip(means, weights, strict=True) if w) / sum(weights))


def test_ignored_targets_give_one_value_at_any_batch_size(ranks):
    def job():
        per_sample = partial(functional.cross_entropy, reduction="none")
        metrics = {size: Loss(per_sample, batch_size=counted) for size in (4, 2, 1)}
        return {
            (computed(m, *my_batches(size, SCORES, LABELS)), m.num_samples) for size, m in metrics.items()
        }

    ((loss, samples),) = set.union(*ranks.run(job))
    kept = LABELS != -100
    expected = -exact_mean(special.log_softmax(SCORES[kept].numpy(), 1)[range(6), LABELS[kept].numpy()])
    assert (loss, samples) == (pytest.approx(expected, rel=1e-12), 6)
    if ranks.backend != "xla":  # It has a cross-entropy of its own, with other last bits.
        assert loss == weighted_mean(
            functional.cross_entropy(SCORES, LABELS, reduction="none").tolist(), kept.tolist()
        )


def test_batch_means_give_one_value_over_the_same_batches(ranks):
    def on_host(y_pred, y):
        return functional.cross_entropy(y_pred.cpu().float(), y.cpu()).to(y.device)

    def job():
        return [
            computed(Loss(on_host, batch_size=counted), *my_batches(size, SCORES, LABELS)) for size in (5, 2)
        ]

    def expected(size):
        whole = batches(size, SCORES, LABELS)
        return weighted_mean([on_host(*batch).item() for batch in whole], [int(counted(y)) for _, y in whole])

    assert ranks.run(job) == [[expected(5), expected(2)]] * ranks.size


def test_nan_names_its_rank(ranks):
    def job():
        y_pred = torch.tensor([math.nan if world().rank == world().size - 1 else 1.0])
        return computed(Loss(functional.mse_loss), (y_pred, torch.zeros(1)))

    with pytest.warns(RuntimeWarning, match=f"losses of NaN: 1 on rank {ranks.size - 1}"):
        assert all(map(math.isnan, ranks.run(job)))


def test_empty_batches_never_reach_the_loss_function(ranks):
    def job():
        metric = Loss(lambda y_pred, y: (y - y_pred).max())
        metric.update(([], []))
        metric.update((Y_PRED[:0], Y[:0]))
        return error_of(metric.compute), computed(metric, mine([([1.0], [4.0])], ([], [])))

    assert ranks.run(job) == [("NotComputableError: Loss has no samples on any rank", 3.0)] * ranks.size


def test_agrees_with_ignite_on_uneven_batches():
    ours, theirs = (
        attached(m(functional.mse_loss), *batches(5, Y_PRED, Y)) for m in (Loss, ignite.metrics.Loss)
    )
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("run", [computed, attached])
@pytest.mark.parametrize(
    ("output", "scale"),
    [
        ((Y_PRED, Y, {"scale": 2}), 2),
        ([Y_PRED, Y], 1),
        ({"y_pred": Y_PRED, "y": Y, "criterion_kwargs": {"scale": 4}, "x": None}, 4),
        ({"y_pred": Y_PRED, "y": Y}, 1),
        ((list(Y_PRED), list(Y)), 1),
        ((tuple(Y_PRED), tuple(Y), {"scale": 2}), 2),
    ],
    ids=["kwargs", "list", "dict with kwargs", "dict", "lists of samples", "tuples of samples"],
)
def test_forms_of_output(run, output, scale):
    metric = Loss(lambda y_pred, y, scale=1: scale * functional.mse_loss(y_pred, y))
    assert run(metric, output) == scale * functional.mse_loss(Y_PRED, Y).item()
    assert metric.num_samples == 12


def test_lists_with_labels_as_ints():
    output = list(SCORES[2:4]), [2, 1]
    assert attached(Loss(functional.cross_entropy), output) == functional.cross_entropy(
        SCORES[2:4], LABELS[2:4]
    )


def test_samples_of_different_shapes():
    output = [torch.zeros(1), torch.zeros(3)], [torch.full((1,), 6.0), torch.full((3,), 2.0)]
    assert attached(Loss(functional.l1_loss), output) == 4
    assert attached(Loss(partial(functional.l1_loss, reduction="none")), output) == 3


@pytest.mark.parametrize("container", [list, tuple])
def test_a_model_with_several_outputs(container):
    def both(y_preds, ys):
        assert type(y_preds) is container
        return sum(map(functional.l1_loss, y_preds, ys))

    def output(rows, error):
        y_preds = torch.zeros(rows, 2), torch.zeros(rows, 5)
        return container(y_preds), container(y_pred + error for y_pred in y_preds)

    metric = Loss(both, batch_size=lambda ys: len(ys[0]), skip_unrolling=True)
    assert (attached(metric, output(3, 1), output(1, 5)), metric.num_samples) == (4, 4)


def test_targets_that_are_not_tensors_go_to_the_loss_function_as_they_are():
    metric = Loss(
        lambda y_pred, y: sum(abs(len(word) - p) for p, word in zip(y_pred, y, strict=True)) / len(y)
    )
    assert attached(metric, ([1.0, 1.0], ["a", "word"])) == 1.5


def test_num_samples_counts_rows_of_per_element_losses():
    metric = Loss(partial(functional.mse_loss, reduction="none"))
    assert metric.num_samples is None
    computed(metric, *batches(5, Y_PRED, Y))
    assert metric.num_samples == 12


def test_weights_may_be_fractions():
    weight = torch.tensor([0.25, 0.5, 2.0], dtype=torch.float64)
    loss_fn = partial(functional.cross_entropy, weight=weight)
    metric = Loss(loss_fn, batch_size=lambda y: weight[y[y != -100]].sum())
    expected = loss_fn(SCORES, LABELS).item()
    assert computed(metric, *batches(2, SCORES, LABELS)) == pytest.approx(expected, rel=1e-12)


def test_low_precision_and_infinity():
    ones = torch.ones(1, dtype=torch.bfloat16)
    assert computed(Loss(functional.l1_loss), *[(ones * 0, ones)] * 257) == 1
    assert computed(Loss(functional.l1_loss), ([0.0], [math.inf]), ([0.0], [1.0])) == math.inf


def test_no_graph_is_built_and_a_group_calls_a_shared_function_once():
    calls = []

    def loss_fn(y_pred, y):
        calls.append(torch.is_grad_enabled())
        return functional.l1_loss(y_pred, y)

    group = MetricGroup({"a": Loss(loss_fn), "b": Loss(loss_fn)})
    assert computed(group, (torch.zeros(2, requires_grad=True), torch.ones(2))) == {"a": 1, "b": 1}
    assert calls == [False]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (Y, "Expected (y_pred, y) or (y_pred, y, kwargs), got a tensor of shape (12, 3)"),
        ({"y": Y}, "got a dict with the keys ['y']"),
        ((Y, Y_PRED, Y), "a dict of arguments for loss_fn, got a tensor"),
        ((Y_PRED, Y, {"typo": 1}), "typo"),
    ],
)
def test_a_bad_output_changes_nothing(output, message):
    metric = Loss(functional.l1_loss)
    metric.update(([0.0], [2.0]))
    assert message in error_of(metric.update, output)
    assert (metric.compute(), metric.num_samples) == (2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": "l1"}, "loss_fn must be callable"),
        ({"batch_size": 32}, "batch_size must be callable"),
        ({"loss_fn": lambda y_pred, y: {"total": 1}}, "The result of loss_fn must be a tensor"),
        ({"batch_size": lambda y: y}, "The batch size must be one number"),
        ({"batch_size": lambda y: -2}, "negative or not finite, such as -2"),
        ({"batch_size": lambda y: math.nan}, "negative or not finite"),
    ],
)
def test_bad_functions(options, message):
    assert message in error_of(
        lambda: computed(Loss(**{"loss_fn": functional.l1_loss, **options}), (Y_PRED, Y))
    )
