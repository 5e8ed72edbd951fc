"""`merge` and copies: the two ways in which samples go from one metric to another on one rank."""

import copy
import importlib
import pickle
import pkgutil

import ignite.metrics
import pytest
import torch

from instep.distributed import local, world
from instep.metrics import (
    Accuracy,
    ConfusionMatrix,
    Fbeta,
    Frequency,
    MeanAbsoluteError,
    MeanSquaredError,
    Metric,
    MetricGroup,
    RunningAverage,
    TopKCategoricalAccuracy,
)
from instep.testing.metric_check import _same, _take

import catalogue
from custom_metrics import MeanError
from helpers import error_of, exchanges_so_far, on_device

ROWS = [
    row
    for family in pkgutil.iter_modules(catalogue.__path__)
    for row in importlib.import_module(f"catalogue.{family.name}").ROWS
]


def fed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric


def errors(*values):
    return on_device([0.0] * len(values)), on_device(values, torch.float32)


def halves(row):
    data = row.data()
    rows = range(len(data[0] if isinstance(data, tuple) else data))
    half = len(rows) // 2
    # Of equal length, since a vector may be one sample.
    return _take(data, rows[:half]), _take(data, rows[-half:])


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_halves_merge_to_the_bits_of_the_whole(row):
    first, second = halves(row)
    whole, other = fed(row.build(), first, second).compute(), fed(row.build(), second)
    merged = row.build().merge(fed(row.build(), first)).merge(other).merge(row.build())
    assert _same(merged.compute(), whole)
    assert _same(other.compute(), fed(row.build(), second).compute())
    # They share nothing afterwards.
    assert _same(fed(other, first).compute(), fed(row.build(), second, first).compute())
    assert _same(merged.compute(), whole)
    assert _same(fed(merged, first).compute(), fed(row.build(), first, second, first).compute())


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_shallow_copy_is_an_independent_metric(row):
    first, second = halves(row)
    twin = copy.copy(metric := fed(row.build(), first))
    assert _same(fed(twin, second).compute(), fed(row.build(), first, second).compute())
    twin.reset()
    assert _same(metric.compute(), fed(row.build(), first).compute())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_of_used_metrics_across_ranks(ranks, duplicate):
    def job():
        member, average = MeanAbsoluteError(), fed(RunningAverage(MeanAbsoluteError(), alpha=0.5), errors(4))
        group = fed(MetricGroup({"mae": member, "twice": 2 * member}), errors(world().rank))
        twins = [fed(duplicate(each), errors(world().size + 1)) for each in (member, group, average)]
        return [each.compute() for each in (*twins, group, average)]

    mean, with_more = (ranks.size - 1) / 2, (3 * ranks.size + 1) / 4
    twins = [with_more, {"mae": with_more, "twice": 2 * with_more}, (ranks.size + 5) / 2]
    assert ranks.run(job) == [[*twins, {"mae": mean, "twice": 2 * mean}, 4]] * ranks.size


@pytest.mark.parametrize("make", [MeanAbsoluteError, MeanError, lambda: 0 + MeanError()])
def test_one_rank_may_merge_alone_and_without_an_exchange(ranks, make):
    def job():
        metric, other, before = (
            fed(make(), errors(world().rank)),
            fed(make(), errors(9, 9)),
            exchanges_so_far(),
        )
        if world().rank == world().size - 1:
            assert metric.merge(other) is metric
        return exchanges_so_far() - before, metric.compute(), other.compute()

    assert ranks.run(job) == [(0, (sum(range(ranks.size)) + 18) / (ranks.size + 2), 9)] * ranks.size


@pytest.mark.parametrize("make", [MeanAbsoluteError, MeanError])
def test_loaded_states_count_once(ranks, make):
    def job():
        first, second = make(), make()
        first.load_state_dict(fed(make(), errors(world().rank)).state_dict())
        second.load_state_dict(fed(make(), errors(8)).state_dict())
        return fed(first, errors(1)).merge(fed(second, errors(2))).compute()

    assert ranks.run(job) == [(sum(range(ranks.size)) + 11 * ranks.size) / (4 * ranks.size)] * ranks.size


def test_what_a_local_metric_has_loaded_is_its_ranks_own(ranks):
    def job():
        own = MeanAbsoluteError(group=local())
        own.load_state_dict(fed(MeanAbsoluteError(group=local()), errors(world().rank)).state_dict())
        return MeanAbsoluteError().merge(own).compute()

    assert ranks.run(job) == [(ranks.size - 1) / 2] * ranks.size


def test_members_of_groups_are_matched_by_name():
    def group(*names):
        scales = {"a": 1, "b": 10}
        return MetricGroup(
            {n: MeanAbsoluteError(lambda out, n=n: (out[0], scales[n] * out[1])) for n in names}
        )

    assert fed(group(*"ab"), errors(1)).merge(fed(group(*"ba"), errors(3))).compute() == {"a": 2, "b": 20}


def test_bad_values_and_time_merge_too():
    spoilt = fed(Accuracy(), ([1], [1])).merge(fed(Accuracy(), ([1], [7])))
    assert "such as 7" in error_of(spoilt.compute)
    assert fed(Frequency(), 1).merge(fed(Frequency(), 2)).compute() > 0


def labels(classes):
    return torch.eye(classes), torch.arange(classes) // 2


def shared_twice():
    return (accuracy := Accuracy()) + accuracy


@pytest.mark.parametrize(
    ("make", "make_other", "message"),
    [
        (Accuracy, lambda: 3, "Accuracy merges with an instep metric, got 3"),
        (Accuracy, ignite.metrics.Accuracy, "merges with an instep metric"),
        (Accuracy, MeanSquaredError, "cannot merge the state of MeanSquaredError"),
        (Accuracy, lambda: fed(Accuracy(), labels(4)), "has had 3 classes so far, but the other has 4"),
        (lambda: TopKCategoricalAccuracy(1), lambda: TopKCategoricalAccuracy(2), "other .* had k=2"),
        (lambda: Fbeta(1), lambda: Fbeta(2), "had beta=2"),
        (shared_twice, lambda: Accuracy() + Accuracy(), "does not share its operands"),
        (lambda: MetricGroup({"a": Accuracy()}), lambda: MetricGroup({"b": Accuracy()}), "has metrics at"),
        (
            lambda: Accuracy() + ignite.metrics.Accuracy(),
            lambda: Accuracy() + Accuracy(),
            "ignite's Accuracy",
        ),
        (lambda: RunningAverage(Accuracy()), lambda: RunningAverage(Accuracy()), "order of its steps"),
        (
            lambda: MetricGroup({"a": Accuracy(), "b": ConfusionMatrix(3)}),
            lambda: MetricGroup({"a": fed(Accuracy(), (torch.eye(3), [0, 1, 2])), "b": ConfusionMatrix(4)}),
            "had num_classes=4",
        ),
    ],
)
def test_a_refused_merge_changes_nothing(make, make_other, message):
    metric = fed(make(), labels(3))
    before = metric.compute()
    with pytest.raises((TypeError, ValueError), match=message):
        metric.merge(make_other())
    assert _same(metric.compute(), before)


def test_a_metric_does_not_merge_with_itself():
    assert "count twice" in error_of((metric := Accuracy()).merge, metric)
    assert "count twice" in error_of((metric + 1).merge, metric + 1)


def test_state_that_nothing_says_how_to_merge_is_refused():
    class Listed(MeanAbsoluteError):
        _state_dict_all_req_keys = ("steps",)

        def reset(self):
            super().reset()
            self.steps = 1

    class SavesItself(MeanAbsoluteError):
        steps = 1

        def state_dict(self):
            return {**super().state_dict(), "steps": self.steps}

    class MergesItself(SavesItself):
        def merge(self, other):
            self.steps += other.steps
            return super().merge(other)

    class Opaque(Metric):
        def update(self, output):
            self.last = output

    assert "no sync_all_reduce says how" in error_of(Listed().merge, Listed())
    assert "needs its own merge" in error_of(SavesItself().merge, SavesItself())
    assert "neither terms nor sync_all_reduce" in error_of(Opaque().merge, Opaque())
    merged = (fed(inner := MergesItself(), errors(1)) + 0).merge(fed(MergesItself(), errors(3)) + 0)
    assert (merged.compute(), inner.steps) == (2, 2)
