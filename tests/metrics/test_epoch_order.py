"""`EpochMetric` for functions that need their rows in order."""

import random

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from torch.utils.data import DataLoader, IterableDataset

from instep.distributed import eval_loader, launch, world
from instep.handlers import evaluate
from instep.metrics import EpochMetric, MeanAbsoluteError, MetricGroup
from instep.metrics.epoch_metric import EpochMetricWarning

from helpers import error_of, forked

pytestmark = pytest.mark.filterwarnings("error")

SERIES = list(zip([1.0, 4.0, 2.0, 5.0, 3.0], [2.0, 3.0, 1.0, 5.0, 4.0], strict=True))
TARGETS = [y for _, y in SERIES]
NEEDS_ORDER = 'Pass order="dataset"'


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SERIES)


def right_directions(y_pred, y):
    return (y_pred.diff().sign() == y.diff().sign()).double().mean().item()


def targets(y_pred, y):
    return y.tolist()


def fed(metric, batches):
    for batch in batches:
        metric.update(batch)
    return metric


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize("data", [SERIES, Stream()], ids=["map", "stream"])
def test_the_data_sets_order_by_hand_attached_and_in_a_group(ranks, data, batch_size):
    def job():
        loader, evaluator = eval_loader(data, batch_size), Engine(lambda _, batch: batch)
        EpochMetric(right_directions, order="dataset").attach(evaluator, "alone")
        members = {"member": EpochMetric(targets, order="dataset"), "mae": MeanAbsoluteError()}
        MetricGroup(members).attach(evaluator, "group")
        (100 * EpochMetric(right_directions, order="dataset")).attach(evaluator, "percent")
        evaluate(evaluator, loader)
        evaluate(evaluator, loader)
        by_hand = fed(EpochMetric(targets, order="dataset"), loader).compute()
        return [by_hand, *(evaluator.state.metrics[name] for name in ("member", "alone", "percent"))]

    assert ranks.run(job) == [[TARGETS, TARGETS, 1, 100]] * ranks.size


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_workers_that_load_ahead_make_no_difference(ranks):
    def job():
        return fed(EpochMetric(targets, order="dataset"), eval_loader(SERIES, 1, **forked(2))).compute()

    assert ranks.run(job) == [TARGETS] * 2


@pytest.mark.parametrize(
    ("updates", "expected"),
    [
        (lambda y: [y[y != 3]], [2, 1, 5, 4]),
        (lambda y: [y.repeat_interleave(2)], [2, 2, 3, 3, 1, 1, 5, 5, 4, 4]),
        (lambda y: y.split(1), TARGETS),
    ],
    ids=["fewer rows", "more rows", "in parts"],
)
def test_a_step_may_change_the_rows_of_its_batch(ranks, updates, expected):
    def job():
        batches = ((part, part) for _, y in eval_loader(SERIES, 2) for part in updates(y.cpu()))
        return fed(EpochMetric(targets, order="dataset"), batches).compute()

    assert ranks.run(job) == [expected] * ranks.size


def test_a_bad_batch_does_not_use_up_the_positions(ranks):
    def job():
        metric = EpochMetric(targets, order="dataset")
        for y_pred, y in eval_loader(SERIES, 2):
            assert error_of(metric.update, (y_pred.repeat(2), y))
            metric.update((y_pred, y))
        return metric.compute()

    assert ranks.run(job) == [TARGETS] * ranks.size


def reading_ahead(loader):
    batches = iter(loader)
    waiting = [batch for _, batch in zip(range(1), batches, strict=False)]
    for batch in batches:
        yield waiting.pop()
        waiting.append(batch)
    yield from waiting


@pytest.mark.parametrize(
    ("batches", "message", "alone"),
    [
        (
            lambda: DataLoader(SERIES[world().rank :: world().size], 2),
            "needs instep.distributed.eval_loader",
            1,
        ),
        (lambda: list(eval_loader(SERIES, 2)), "needs instep.distributed.eval_loader", 1),
        (lambda: reading_ahead(eval_loader(SERIES, 1)), "before the next is loaded", 1),
        (lambda: (batch for _ in "12" for batch in eval_loader(SERIES, 2)), "twice", 2),
    ],
    ids=["another loader", "a list", "a prefetcher", "two passes"],
)
def test_unknown_positions_are_an_error_on_several_ranks_and_arrival_on_one(ranks, batches, message, alone):
    def job():
        metric = fed(EpochMetric(targets, order="dataset"), batches())
        return metric.compute() if world().size == 1 else error_of(metric.compute)

    results = ranks.run(job)
    assert results == [TARGETS * alone] if ranks.size == 1 else all(message in error for error in results)


def test_the_order_is_saved_and_loads_at_another_world_size(ranks):
    def rows(are_early):
        loader = eval_loader(SERIES, 1)
        return (batch for batch in loader if (loader.positions.start < 3) == are_early)

    def resume(state):
        (metric := EpochMetric(targets, order="dataset")).load_state_dict(state)
        return fed(metric, rows(are_early=False)).compute()

    def save():
        return fed(EpochMetric(targets, order="dataset"), rows(are_early=True)).state_dict()

    state = launch(save, backend="threads", nprocs=2)[0]
    assert ranks.run(resume, state) == [TARGETS] * ranks.size
    assert "had order='dataset'" in error_of(EpochMetric(targets).load_state_dict, state)
    EpochMetric(targets, order="value").load_state_dict(EpochMetric(targets).state_dict())


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_without_order_a_function_that_needs_it_is_told_of(ranks, batch_size):
    def job(options):
        return fed(EpochMetric(right_directions, **options), eval_loader(SERIES, batch_size)).compute()

    with pytest.warns(EpochMetricWarning, match=NEEDS_ORDER):
        assert ranks.run(job, {}) == [0.5] * ranks.size
    assert max(map(len, ranks.warnings)) == 1
    for silenced in ({"order": "value"}, {"check_compute_fn": False}):
        assert ranks.run(job, silenced) == [0.5] * ranks.size


def test_the_first_batch_is_enough_to_tell():
    with pytest.warns(EpochMetricWarning, match=NEEDS_ORDER):
        fed(EpochMetric(right_directions), eval_loader(SERIES, 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("batch_size", [1, 3, 200])
@pytest.mark.parametrize(
    "function",
    [
        lambda y_pred, y: (y_pred * y).sum(),
        lambda y_pred, y: (y - y.mean()).mean().item(),
        lambda y_pred, y: {"a": [y.max(), np.float32(len(y))], "text": "x", "figure": object()},
        lambda y_pred, y: y.mean().item() + random.random() + np.random.rand() + torch.rand(()).item(),
        lambda y_pred, y: torch.nan,
    ],
    ids=["rounds", "cancels", "nested", "random", "nan"],
)
def test_a_function_that_takes_any_order_gets_no_warning(function, batch_size, dtype):
    y_pred, y = torch.randn(2, 600, generator=torch.Generator().manual_seed(0)).to(dtype)
    fed(EpochMetric(function), zip(y_pred.split(batch_size), y.split(batch_size), strict=True)).compute()


def test_the_trial_on_sorted_rows_draws_nothing():
    def draws(order):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        metric = EpochMetric(
            lambda *_: (random.random(), np.random.rand(), torch.rand(()).item()), order=order
        )
        return fed(metric, [([2, 1], [2, 1])]).compute(), metric.compute()

    assert draws(None) == draws("value")


def test_a_subclass_may_have_an_order_of_its_own():
    class Norm(EpochMetric):
        def __init__(self, order):
            super().__init__(lambda y_pred, y: (y - y_pred).norm(order).item())

    assert "had order=1" in error_of(Norm(2).load_state_dict, Norm(1).state_dict())


def test_an_unknown_order_is_refused():
    with pytest.raises(ValueError, match="order"):
        EpochMetric(targets, order="arrival")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_first_batch_that_agrees_by_chance_does_not_end_the_doubt(dtype):
    def change_over_50_rows(y_pred, y):
        return (y[50:] - y[:-50]).abs().sum().item()

    metric, y = EpochMetric(change_over_50_rows), torch.arange(256.0).sin().to(dtype)
    for batch in y.split(32):
        metric.update((batch, batch))
    with pytest.warns(EpochMetricWarning, match='order="dataset"'):
        metric.compute()


def test_a_function_with_a_generator_of_its_own_gets_no_warning():
    generator = np.random.default_rng(0)
    metric = EpochMetric(lambda y_pred, y: y.mean().item() + generator.random())
    metric.update(([2.0, 1.0], [4.0, 2.0]))
    assert 3 <= metric.compute() < 4


def test_a_streams_collate_function_stays_the_users():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    loader = eval_loader(Stream(), 2, collate_fn=tuple)
    assert (list(loader), loader.collate_fn) == ([(0, 1), (2,)], tuple)
    loader.collate_fn = list
    assert [(batch, loader.positions) for batch in loader] == [([0, 1], range(2)), ([2], range(2, 3))]
