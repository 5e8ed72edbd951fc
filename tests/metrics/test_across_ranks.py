"""What the base class does for every metric when there are several ranks."""

import copy
import math

import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError

from instep.distributed import local, world
from instep.metrics import Accuracy, MeanAbsoluteError, MeanSquaredError, Metric, MetricGroup
from instep.metrics.statistics import Histogram

from helpers import error_of, exchanges_so_far, mine, on_device

two_or_more = pytest.mark.ranks(min_size=2)


def with_errors(metric, errors):
    metric.update((on_device([0.0] * len(errors)), on_device(errors)))
    return metric


@two_or_more
def test_an_empty_rank_takes_part(ranks):
    def job():
        metric = Accuracy()
        if batch := mine([([0, 1], [0, 2]), ([2, 1], [2, 1])]):
            metric.update((on_device(torch.eye(3)[batch[0]]), on_device(batch[1])))
        return metric.num_samples, metric.compute(), metric.num_samples

    assert ranks.run(job) == [(None, 3 / 4, 4)] * ranks.size


def test_no_samples_anywhere_is_not_computable(ranks):
    errors = ranks.run(lambda: error_of(with_errors(MeanAbsoluteError(), []).compute))
    assert (
        errors
        == [f"{NotComputableError.__name__}: MeanAbsoluteError has no samples on any rank"] * ranks.size
    )


@two_or_more
def test_metrics_attached_in_another_order_are_an_error(ranks):
    def job():
        engine = Engine(lambda _, errors: (torch.zeros(2), torch.tensor(errors)))
        metrics = [("mae", MeanAbsoluteError()), ("mse", MeanSquaredError())]
        for name, metric in metrics[:: -1 if world().rank else 1]:
            metric.attach(engine, name)
        return error_of(engine.run, [mine([[1.0, 2.0]], [3.0, 4.0])])

    for error in ranks.run(job):
        assert "rank 0: compute of MeanAbsoluteError(divide_by='rows'), attached as 'mae'" in error
        assert ": compute of MeanSquaredError(divide_by='rows'), attached as 'mse'" in error


@two_or_more
@pytest.mark.parametrize(
    "build_two",
    [lambda: [MeanSquaredError() for _ in range(2)], lambda: [one := MeanSquaredError(), copy.deepcopy(one)]],
    ids=["one line", "a copy"],
)
def test_twins_computed_in_opposite_orders_are_an_error(ranks, build_two):
    def job():
        twins = [with_errors(metric, [1.0 + index]) for index, metric in enumerate(build_two())]
        crossed = [error_of(metric.compute) for metric in twins[:: -1 if world().rank else 1]]
        return crossed, [metric.compute() for metric in twins]

    for crossed, in_order in ranks.run(job):
        assert all(error.startswith("MismatchError") for error in crossed)
        assert in_order == [1, 4]


@two_or_more
def test_local_metrics_on_some_ranks_do_not_disturb_the_others(ranks):
    def build(group):
        return 2 * with_errors(MeanAbsoluteError(group=group), [float(world().rank)])

    def job():
        own = build(local()).compute() if world().rank == 1 else None
        return own, build(None).compute()

    assert ranks.run(job)[:2] == [(None, ranks.size - 1), (2, ranks.size - 1)]


@two_or_more
def test_different_numbers_of_classes_are_an_error_that_gives_both(ranks):
    def job():
        metric = Accuracy()
        metric.update((torch.ones(1, 4 if world().rank else 3), torch.zeros(1).long()))
        return error_of(metric.compute)

    for error in ranks.run(job):
        assert "rank 0: 3 classes" in error
        assert ": 4 classes" in error


@two_or_more
def test_different_settings_are_an_error_that_gives_both(ranks):
    for error in ranks.run(lambda: error_of(Accuracy(ignore_index=min(world().rank, 1)).compute)):
        assert "ignore_index=0" in error
        assert "ignore_index=1" in error


def test_nan_gives_nan_and_a_warning_with_the_rank_and_the_count(ranks):
    def job():
        is_last = world().rank == world().size - 1
        return with_errors(MeanAbsoluteError(), [math.nan, 1.0, math.nan] if is_last else [1.0]).compute()

    with pytest.warns(RuntimeWarning, match=f"samples with NaN: 2 on rank {ranks.size - 1}"):
        assert all(map(math.isnan, ranks.run(job)))
    assert all(ranks.warnings)


def test_a_group_with_arithmetic_in_it_makes_one_exchange(ranks):
    def job():
        mse = MeanSquaredError()
        group = with_errors(MetricGroup({"mae": MeanAbsoluteError(), "mse": mse, "rmse": mse**0.5}), [2.0])
        before = exchanges_so_far()
        return group.compute(), exchanges_so_far() - before, mse.num_samples

    # A rank that is alone needs none.
    exchanges = 1 if ranks.size > 1 else 0
    assert ranks.run(job) == [({"mae": 2, "mse": 4, "rmse": 2}, exchanges, ranks.size)] * ranks.size


def test_a_table_too_large_for_the_frame_is_summed(ranks):
    class Cells(Metric):
        def terms(self, batch):
            return {"cells": Histogram(batch.y.long(), (300, 300))}

        def formula(self, total):
            return total.cells.flatten().nonzero().flatten().tolist(), int(total.cells[0, 0])

    expected = [0, *range(89_000, 89_000 + ranks.size)], ranks.size
    assert (
        ranks.run(lambda: with_errors(Cells(), [0.0, 89_000.0 + world().rank]).compute())
        == [expected] * ranks.size
    )


@two_or_more
def test_a_state_loaded_on_one_rank_only_is_an_error(ranks):
    def job():
        metric, state = MeanAbsoluteError(), with_errors(MeanAbsoluteError(), [1.0]).state_dict()
        if world().rank == 1:
            metric.load_state_dict(state)
        return error_of(metric.compute)

    assert all(
        "disagree about the number of samples in the loaded state" in error for error in ranks.run(job)
    )
