"""evaluate warns where samples count twice, or not at all."""

import pytest
import torch
from ignite.engine import Engine
from torch.utils.data import DataLoader, RandomSampler

from instep.distributed import eval_loader, local, train_loader, world
from instep.handlers import evaluate
from instep.metrics import Average, Bootstrap, MetricGroup

from data_sources import Counting

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def counted(build, group=None):
    """How many samples each of two evaluations counts."""
    loader, metric = build(), Average(group=group)
    evaluator = Engine(lambda engine, batch: batch.reshape(len(batch), -1)[:, :1])
    metric.attach(evaluator, "mean")
    evaluate(evaluator, loader, group=group)
    evaluate(evaluator, loader, group=group)
    metric.compute()
    return metric.num_samples


def own(samples):
    return torch.arange(samples) + 100 * world().rank


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: train_loader(range(30), 8), "train_loader drops 6 of the 30 samples"),
        (lambda: train_loader(Counting(30), 8), "train_loader drops a short last batch"),
        (lambda: DataLoader(own(7), 3, drop_last=True), "drop_last=True drops 1 of this rank's 7 samples"),
        (lambda: DataLoader(own(7), 3, sampler=RandomSampler(range(7), True)), "draws with replacement"),
    ],
)
def test_a_loader_that_shows_its_fault_gets_one_warning(ranks, build, text):
    with pytest.warns(UserWarning, match=f"{text}.*eval_loader"):
        ranks.run(counted, build)
    assert [len(caught) for caught in ranks.warnings] == [1] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(range(103), 8),
        lambda: DataLoader(torch.arange(206).reshape(103, 2), 1),
        lambda: eval_loader(range(103), 8, sharded=True),
    ],
)
def test_ranks_that_all_evaluate_the_same_data_are_told(ranks, build):
    with pytest.warns(UserWarning, match=f"each sample probably counts {ranks.size} times.*eval_loader"):
        assert ranks.run(counted, build) == [103 * ranks.size] * ranks.size
    assert [len(caught) for caught in ranks.warnings] == [1] * ranks.size


@pytest.mark.parametrize(
    "build",
    [
        lambda: train_loader(range(6 * world().size), 2 * world().size),
        lambda: DataLoader(own(6), 3, drop_last=True),
        lambda: DataLoader(torch.ones(6, 2), 3),
        lambda: DataLoader(torch.tensor([[1, 2]] * 6), 3),
        lambda: eval_loader([0, 1] * 3 * world().size, 2),
    ],
)
def test_a_sound_evaluation_gets_no_warning(ranks, build):
    assert ranks.run(counted, build) == [6 * ranks.size] * ranks.size


def scored(metric, loader, group=None):
    evaluator = Engine(lambda engine, batch: batch[:, None])
    metric.attach(evaluator, "mean")
    evaluate(evaluator, loader, group=group)
    return evaluate(evaluator, loader, group=group).get("mean")


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("wrap", [lambda m: m, abs, Bootstrap, lambda m: MetricGroup({"a": m})])
def test_a_rank_that_evaluates_alone_is_told_if_it_has_only_its_share(ranks, wrap):
    def job():
        if world().rank == 0:
            scored(wrap(Average(group=local())), eval_loader(range(999), 50), local())

    with pytest.warns(UserWarning, match="only the share of 1 of them.*Give eval_loader the same group="):
        ranks.run(job)
    assert [len(caught) for caught in ranks.warnings] == [1] + [0] * (ranks.size - 1)


def test_groups_that_differ_on_purpose_get_no_warning(ranks):
    def job():
        shared = range(world().size)
        return (
            scored(Average(group=local()), eval_loader(shared, 1)),
            scored(Average(), eval_loader(shared, 1), local()),
            scored(Average(group=local()), eval_loader(shared, 1, group=local()), local()),
            scored(Average(group=local()), eval_loader([world().rank], 1, sharded=True), local()),
        )

    mean = (ranks.size - 1) / 2
    assert ranks.run(job) == [(rank, mean, mean, rank) for rank in range(ranks.size)]


def test_each_rank_may_evaluate_everything_by_itself(ranks):
    assert ranks.run(lambda: counted(lambda: DataLoader(range(9), 4), local())) == [9] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_a_rank_with_no_batch_has_its_length_compared_too(ranks):
    with pytest.raises(RuntimeError, match="the length of eval_loader's data set"):
        ranks.run(counted, lambda: eval_loader(range(1 if world().rank else 2), 2))


@pytest.mark.ranks(backends=["gloo"], min_size=3)
@pytest.mark.parametrize(("samples", "even", "count"), [(21, True, 24), (24, True, 24), (21, False, 21)])
def test_accelerates_loader_is_warned_of_if_it_pads(ranks, samples, even, count):
    def build():
        from accelerate.data_loader import prepare_data_loader

        place = {"num_processes": world().size, "process_index": world().rank}
        return prepare_data_loader(DataLoader(range(samples), 4), even_batches=even, **place)

    if count == samples:
        assert ranks.run(counted, build) == [count] * 3
    else:
        with pytest.warns(UserWarning, match="accelerate's loader repeats 3 of the 21 samples"):
            assert ranks.run(counted, build) == [count] * 3
