"""Plain numbers take short cuts. Each must give what the statistics give."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch

from instep.distributed import world
from instep.distributed.data.repeats import Repeats, note_repeats, noting_repeats
from instep.metrics import Average, Frequency, GeometricAverage, Loss, RunningAverage, VariableAccumulation
from instep.metrics.general import frequency

from helpers import error_of, exchanges_so_far, mine

VALUES = [0.1, -0.0, 3, 1 / 3, -7e22, 1e-280, 5e-324, 1e308, 2**60 + 1, np.float32(0.3), np.float64(0.7)]
VALUES += [torch.tensor(0.1), torch.tensor(0.3, dtype=torch.bfloat16), torch.tensor(5), torch.tensor(True)]


def exactly(value):
    return type(value), repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def average(**options):
    return RunningAverage(output_transform=lambda output: output, alpha=0.9, **options)


def through_statistics(value, weight):
    """A batch size that is a float takes no short cut."""
    return value, float(weight)


@pytest.mark.parametrize("every", [1, 3])
def test_a_running_average_has_the_bits_of_the_statistics(ranks, every):
    def job():
        random = np.random.default_rng(world().rank)
        quick, slow = average(every=every).named("quick"), average(every=every).named("slow")
        seen = [], []
        for step in range(120):
            if step % 6 == 0:
                quick.reset()
                slow.reset()
            output = VALUES[random.integers(len(VALUES))], int(random.choice([1, 3, 2**40 + 1]))
            quick.update(output)
            slow.update(through_statistics(*output))
            for metric, results in zip((quick, slow), seen, strict=True):
                results.append((exactly(metric.compute()), metric.num_samples))
        return seen

    by_rank = ranks.run(job)
    assert by_rank == [(by_rank[0][1],) * 2] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize(
    "odd", [torch.empty(0), (math.nan, 0), math.nan, math.inf, (2.0, -1), (2.0, 0.5), torch.ones(2)], ids=repr
)
def test_ranks_agree_when_one_has_no_plain_number(ranks, odd):
    def outcome(plain):
        metric = average().named("loss")
        metric.update(plain)
        return [(error_of(metric.update, mine([plain, odd], plain)), repr(metric.compute())) for _ in "12"]

    def job():
        return outcome((4.0, 2)), outcome(through_statistics(4.0, 2))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        by_rank = ranks.run(job)
    assert by_rank == [(by_rank[0][1],) * 2] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_a_step_is_one_exchange_if_all_ranks_have_the_same_kind(ranks):
    def job():
        before = exchanges_so_far()
        for output in (1.0, torch.tensor(1.0), torch.ones(2), math.inf):
            average().named("loss").update(output)
        return exchanges_so_far() - before

    assert ranks.run(job) == [4] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("change", [copy.copy, lambda metric: metric.named("late")], ids=["copy", "named"])
def test_the_short_cut_has_the_tag_of_the_merge_after_a_change_of_identity(ranks, change):
    def job():
        (metric := average()).update(1.0)
        metric.compute()
        (metric := change(metric)).update(mine([1.0], through_statistics(1.0, 1)))
        return metric.compute()

    assert ranks.run(job) == [1.0] * ranks.size


def test_numbers_in_a_window_outlast_the_data_and_a_copy():
    metric, expected = average(every=4), average(every=4)
    for value in (1.0, 2.0, 4.0):
        metric.update(value)
        expected.update(through_statistics(value, 1))
    twin, loaded = copy.copy(metric), average(every=4)
    loaded.load_state_dict(copy.deepcopy(metric).state_dict())
    with noting_repeats():
        note_repeats(Repeats(frozenset({0}), is_here=True))
        for each in (metric, twin, loaded, expected):
            each.update(100.0)
    assert metric.compute() == twin.compute() == loaded.compute() == expected.compute() < 4


@pytest.mark.parametrize("make", [Average, GeometricAverage])
def test_numbers_have_the_bits_of_tensors(make):
    quick, slow = make(), make()
    for value in [abs(each) for each in VALUES[:-1] if each] * 2:
        quick.update(value)
        slow.update(torch.from_numpy(np.array([[value.item() if torch.is_tensor(value) else value]])))
        assert float(quick.compute()) == float(slow.compute())


def test_a_loss_as_a_number_has_the_bits_of_a_tensor():
    quick = Loss(lambda y_pred, _: y_pred.mean())
    slow = Loss(lambda y_pred, _: y_pred.mean(), batch_size=lambda y: torch.tensor(len(y)))
    for size in (3, 7, 7, 1, 11):
        for metric in (quick, slow):
            metric.update((torch.linspace(0.1, 9, size) ** 3, torch.zeros(size)))
    assert (quick.compute(), quick.num_samples) == (slow.compute(), slow.num_samples)


def test_a_users_terms_get_the_dtype_that_was_given():
    class Watching(Average):
        def terms(self, batch):
            assert batch.tensors[0].dtype is torch.float32
            return super().terms(batch)

    (metric := Watching()).update(torch.tensor(2.0))
    assert metric.compute() == 2


def test_an_accumulator_alone_is_what_its_exact_sum_is():
    class Summed(VariableAccumulation):
        def formula(self, total):
            return super().formula(total)

    values = torch.tensor([-0.0, -math.nan, math.inf, -math.inf, 5e-324, 0.1], dtype=torch.float64)
    quick, slow = (kind(lambda _, x: x) for kind in (VariableAccumulation, Summed))
    for metric in (quick, slow):
        metric.update(values)
    assert torch.equal(quick.compute()[0].view(torch.int64), slow.compute()[0].view(torch.int64))


def test_the_tally_of_frequency_is_what_its_statistics_are(monkeypatch):
    now = [0]
    monkeypatch.setattr(frequency, "perf_counter_ns", lambda: now[0])
    quick, slow = Frequency(), Frequency()
    for items in (3, 0, torch.tensor(7), 2**53 - 10, 5, 0.5, 11):
        now[0] += 7919
        quick.update(items)
        slow.update(float(items))
        assert (quick.compute(), quick.num_samples) == (slow.compute(), slow.num_samples)
