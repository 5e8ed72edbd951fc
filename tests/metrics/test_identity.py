"""What tells one metric from another: its line, its name and its arguments."""

import copy
import enum
from argparse import Namespace
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from ignite.engine import Engine

from instep.distributed import local, world
from instep.metrics import (
    Accuracy,
    Fbeta,
    HitRate,
    MeanAbsoluteError,
    Metric,
    MetricGroup,
    RunningAverage,
    TopKCategoricalAccuracy,
    sync_all_reduce,
)

from custom_metrics import MeanError
from helpers import error_of, on_device

pytestmark = pytest.mark.filterwarnings("error")
MIX_UP = r"silently mixed up\. Call \.named"


class Undecorated(Metric):
    _state_dict_all_req_keys = ("wrong", "rows")

    def reset(self):
        self.wrong = self.rows = 0

    def update(self, output):
        self.wrong += (output[0] != output[1]).sum().item()
        self.rows += len(output[1])

    @sync_all_reduce("wrong", "rows")
    def compute(self):
        return 1 - self.wrong / self.rows


class Holder(Metric):
    def __init__(self):
        self.inner = [Accuracy()]
        super().__init__()

    def update(self, output):
        self.inner[0].update(output)

    def compute(self):
        return self.inner[0].compute()


class Configured(MeanAbsoluteError):
    def __init__(self, setting=None, verbose=False):
        super().__init__()


def on_several_lines():
    accuracy = Accuracy()
    right = 1 - MeanError()
    return accuracy * right


# Each gives 1 if all predictions are right, and 0 if all are wrong.
SCORES = {
    "Accuracy": Accuracy,
    "Fbeta": lambda: Fbeta(1),
    "arithmetic": lambda: 1 - MeanAbsoluteError(),
    "several lines": on_several_lines,
    "group": lambda: MetricGroup({"a": Accuracy(), "b": 1 - MeanError()}),
    "ignite's style": lambda: 1 - MeanError(),
    "undecorated": Undecorated,
    "holder": Holder,
}


def batch_of(site):
    """Site A is always right, and B always wrong."""
    return on_device([1]), on_device([int(site == "A")])


def sites_as_met():
    return "BA" if world().rank % 2 else "AB"


def by_site(make):
    metrics = {}
    for site in sites_as_met():
        metrics[site] = make(site)
        metrics[site].update(batch_of(site))
    return [metrics[site] for site in "AB"]


@pytest.mark.parametrize("kind", SCORES)
def test_named_metrics_may_be_built_in_any_order(ranks, kind):
    def job():
        return [metric.compute() for metric in by_site(lambda site: SCORES[kind]().named(site))]

    expected = [{"a": 1, "b": 1}, {"a": 0, "b": 0}] if kind == "group" else [1, 0]
    assert ranks.run(job) == [expected] * ranks.size


@pytest.mark.parametrize(
    "make",
    [
        lambda site: Accuracy().named(site) * 1,
        lambda site: (1 - MeanError()).named(site),
        lambda site: 1 - MeanError().named(site),
        lambda site: copy.deepcopy(Fbeta(1)).named(site),
    ],
)
def test_a_name_on_either_level_serves_results_and_states(ranks, make):
    def job():
        fresh = [make(site) for site in "AB"]
        for metric, twin in zip(by_site(make), fresh, strict=True):
            twin.load_state_dict(metric.state_dict())
        return [twin.compute() for twin in fresh]

    assert ranks.run(job) == [[1, 0]] * ranks.size


def test_an_operand_that_several_share_keeps_its_own_identity(ranks):
    def job():
        shared = Accuracy()
        gaps = by_site(lambda site: (Accuracy() - shared).named(site))
        return [gap.compute() for gap in gaps], shared.compute()

    assert ranks.run(job) == [([0.5, -0.5], 0.5)] * ranks.size


@pytest.mark.parametrize("source", [Accuracy, Undecorated, None])
def test_named_running_averages(ranks, source):
    def make():
        return RunningAverage(source()) if source else RunningAverage(output_transform=float)

    def job():
        averages = {site: make().named(site) for site in sites_as_met()}
        for site in "AB":
            averages[site].update(batch_of(site) if source else float(site == "A"))
            averages[site].load_state_dict(averages[site].state_dict())
        return [averages[site].compute() for site in "AB"]

    assert ranks.run(job) == [[1, 0]] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("make", [Accuracy, MeanError, lambda: Fbeta(1)])
def test_named_metrics_that_are_computed_in_different_orders_are_an_error(ranks, make):
    def job():
        return error_of(by_site(lambda site: make().named(site))[world().rank % 2].compute)

    for error in ranks.run(job):
        assert all(text in error for text in ("MismatchError", "named 'A'", "named 'B'"))


@pytest.mark.parametrize("kind", SCORES)
def test_building_on_first_sight_without_a_name_gets_one_warning_for_each_line(ranks, kind):
    def job():
        metrics = defaultdict(SCORES[kind])
        for site in "ABC":
            metrics[site].update(batch_of(site))

    with pytest.warns(UserWarning, match=MIX_UP) if ranks.size > 1 else nullcontext():
        ranks.run(job)
    lines = 0 if ranks.size == 1 else 2 if kind == "several lines" else 1
    assert [len(caught) for caught in ranks.warnings] == [lines] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_copies_and_running_averages_get_the_warning_too(ranks):
    def job():
        prototype = Accuracy()
        copies, averages = defaultdict(lambda: copy.copy(prototype)), {}
        for site in "AB":
            copies[site].update(batch_of(site))
            source = Accuracy()
            averages[site] = RunningAverage(source)
            averages[site].update(batch_of(site))

    with pytest.warns(UserWarning, match=MIX_UP):
        ranks.run(job)
    assert [len(caught) for caught in ranks.warnings] == [2] * ranks.size


def test_sound_jobs_get_no_warning(ranks):
    def job():
        kept = []
        for make in SCORES.values():
            built_ahead = [make() for _ in range(2)]
            for metric in built_ahead:
                metric.update(batch_of("A"))
                metric.compute()
            for _ in range(2):
                kept.append(make())
                kept[-1].update(batch_of("A"))
                kept[-1].compute()
        for _ in range(2):
            kept.append(Accuracy(group=local()))
            kept[-1].update(batch_of("A"))
            kept.append(Accuracy())
            kept[-1].update(batch_of("A"))
            kept[-1].reset()
            kept.append(Accuracy())
            MetricGroup({"a": kept[-1]}).attach(Engine(lambda *_: None), "all")
            kept[-1].update(batch_of("A"))
        first = MeanError()
        first.update(batch_of("A"))
        second = MeanError()
        second.update(batch_of("B"))
        return (first * 2 + second * 3).compute()

    assert ranks.run(job) == [3] * ranks.size


def test_named_takes_a_string_and_leaves_the_state_alone():
    metric = Accuracy()
    assert metric.named("A") is metric
    Accuracy().named("B").load_state_dict(metric.state_dict())
    with pytest.raises(TypeError, match="name must be a string, got 3"):
        metric.named(3)


Mode = enum.Enum("Mode", "ONE TWO")


@pytest.mark.parametrize(
    "setting",
    [
        np.int64,
        np.float32,
        torch.tensor,
        Mode,
        lambda k: [np.int8(k)],
        lambda k: [torch.int8, torch.int16][k - 1],
    ],
)
def test_a_state_does_not_load_under_another_setting(setting):
    state = Configured(setting(1)).state_dict()
    Configured(setting(1)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"had setting=.*ignored_arguments"):
        Configured(setting(2)).load_state_dict(state)


@pytest.mark.parametrize(
    "setting",
    [range, lambda k: np.array([k]), lambda k: torch.tensor([[k]]), lambda k: {"k": k}, lambda k: {k, 0}],
)
def test_a_state_loads_with_a_warning_under_another_array_or_dict_of_the_users(setting):
    state = Configured(setting(1)).state_dict()
    Configured(setting(1)).load_state_dict(state)
    with pytest.warns(UserWarning, match=r"had setting=.*ignored_arguments"):
        Configured(setting(2)).load_state_dict(state)
    with pytest.raises(ValueError, match="had setting="):
        Configured(setting(2)).merge(Configured(setting(1)))


def test_an_array_for_one_of_our_arguments_must_agree():
    with pytest.raises(ValueError, match="had top_k="):
        HitRate(range(1, 3)).load_state_dict(HitRate(range(1, 4)).state_dict())


def test_an_attribute_that_was_set_counts_as_its_argument(ranks):
    def job():
        changed = HitRate([1])
        changed.top_k = [2]
        HitRate([2]).load_state_dict(state := changed.state_dict())
        changed.top_k = [world().rank + 1]
        changed.update(([[1.0, 2.0]], [[0, 1]]))
        return error_of(HitRate([1]).load_state_dict, state), error_of(changed.compute)

    for loading, computing in ranks.run(job):
        assert "had top_k=[2], but this one has [1]" in loading
        assert computing is None if ranks.size == 1 else computing.startswith("MismatchError")


def test_a_number_is_the_same_in_any_type():
    state = TopKCategoricalAccuracy(np.int64(1)).state_dict()
    TopKCategoricalAccuracy(1).load_state_dict(state)
    with pytest.raises(ValueError, match="had k=1, but this one has 2"):
        TopKCategoricalAccuracy(np.int64(2)).load_state_dict(state)


def test_arguments_are_found_however_the_constructor_takes_them():
    class Starred(TopKCategoricalAccuracy):
        def __init__(self, *given, **options):
            super().__init__(*given, **options)

    class FromCommandLine(Accuracy):
        def __init__(self, args, kwargs=None):
            super().__init__()

    Starred(k=1, device="meta").load_state_dict(Starred(k=1, device="cpu").state_dict())
    Starred(1, abs, "meta").load_state_dict(Starred(1, abs, "cpu").state_dict())
    assert "had k=1" in error_of(Starred(k=2).load_state_dict, Starred(k=1).state_dict())
    assert "had given[0]=1" in error_of(Starred(2).load_state_dict, Starred(1).state_dict())
    assert FromCommandLine(Namespace(k=1)).state_dict()["configuration"] == {"kwargs": "None"}


@pytest.mark.parametrize("data", [range(10**12), torch.zeros(10**4), np.longdouble(1), torch.nn.Linear(1, 1)])
def test_data_and_objects_are_no_settings(data):
    assert Configured(data).state_dict()["configuration"] == {"verbose": "False"}


@pytest.mark.ranks(min_size=2)
def test_an_argument_that_differs_between_ranks_is_an_error_that_names_the_cure(ranks):
    class Quiet(Configured):
        ignored_arguments = ("verbose",)

    class Quieter(Quiet):
        ignored_arguments = "setting"

    def job():
        rank = world().rank
        metrics = Configured(verbose=rank == 0), Quiet(verbose=rank == 0), Quieter(rank, rank == 0)
        group = MetricGroup({"a": Configured(verbose=rank == 0)})
        for metric in metrics:
            metric.update((on_device([0]), on_device([rank])))
        Quiet(verbose=rank == 1).load_state_dict(metrics[1].state_dict())
        return error_of(metrics[0].compute), error_of(group.compute), [m.compute() for m in metrics[1:]]

    for *errors, results in ranks.run(job):
        assert all("verbose=True" in error and "ignored_arguments" in error for error in errors)
        assert results == [(ranks.size - 1) / 2] * 2


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("number", [np.int64, torch.tensor])
def test_ranks_must_agree_on_a_number_of_any_type(ranks, number):
    for error in ranks.run(lambda: error_of(Configured(number(world().rank)).compute)):
        assert "setting=0" in error
        assert "setting=1" in error


@pytest.mark.ranks(min_size=2)
def test_the_warning_comes_where_a_line_builds_several_metrics_for_a_key(ranks):
    def job():
        by_site = defaultdict(lambda: [Accuracy(), Accuracy()])
        for site in "AB":
            by_site[site][0].update(([1], [1]))

    with pytest.warns(UserWarning, match=r"Call \.named"):
        ranks.run(job)


def test_parts_that_are_merged_in_a_loop_get_no_warning(ranks):
    def job():
        total, parts = Accuracy(), []
        for label in (0, 1):
            parts.append(part := Accuracy())
            part.update(([label], [1]))
            total.merge(part)
        return total.compute()

    assert ranks.run(job) == [0.5] * ranks.size
