import copy
import time

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from instep.distributed import eval_loader, local, parallelize, world
from instep.handlers import Validation, evaluate
from instep.metrics import Accuracy, MeanAbsoluteError

from helpers import error_of, on_device

FOUR_OF_FIVE = TensorDataset(torch.tensor([0, 1, 1, 1, 1]), torch.ones(5).long())


def evaluator_of(metric, step=lambda engine, batch: batch):
    engine = Engine(step)
    metric.attach(engine, "result")
    return engine


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch_size", [1, 2])
def test_each_sample_counts_once(ranks, batch_size):
    def job():
        errors = TensorDataset(torch.zeros(2), torch.tensor([1.0, 7.0]))
        accuracy = evaluate(evaluator_of(Accuracy()), eval_loader(FOUR_OF_FIVE, batch_size))
        return accuracy, evaluate(evaluator_of(MeanAbsoluteError()), eval_loader(errors, batch_size))

    assert ranks.run(job) == [({"result": 4 / 5}, {"result": 4})] * ranks.size


@pytest.mark.filterwarnings("ignore:DistributedSampler")
@pytest.mark.parametrize("run", [evaluate, Engine.run], ids=["evaluate", "run"])
def test_a_sampler_is_warned_of_only_if_it_pads(ranks, run):
    def job():
        loader = DataLoader(
            FOUR_OF_FIVE, 2, sampler=DistributedSampler(FOUR_OF_FIVE, world().size, world().rank)
        )
        for _ in range(2):
            run(evaluator_of(Accuracy()), loader)

    ranks.run(job)
    repeats = -5 % ranks.size
    for caught in ranks.warnings:
        assert len(caught) == bool(repeats)
        assert all(f"repeats {repeats} of the 5 samples" in text and "eval_loader" in text for text in caught)


@pytest.mark.ranks(min_size=2)
def test_ranks_that_validate_at_different_steps_are_told(ranks):
    def job():
        trainer, event = Engine(lambda engine, batch: None), Events.ITERATION_COMPLETED
        evaluator = Engine(lambda engine, batch: None)
        Validation(evaluator, [0], event=event(every=3 if world().rank else 2)).attach(trainer)
        return error_of(trainer.run, range(6))

    for error in ranks.run(job):
        assert "at iteration 2" in error
        assert "at iteration 3" in error


def test_unsized_data_may_change_its_length(ranks):
    def job():
        metric = MeanAbsoluteError(group=local())
        evaluator = evaluator_of(metric)
        counts = []
        for batches in (3, 5, 2):
            evaluate(evaluator, (([0], [1]) for _ in range(batches)))
            counts.append(metric.num_samples)
        return counts

    assert ranks.run(job) == [[3, 5, 2]] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("wrapped_by", ["parallelize", "the user"])
def test_a_model_with_batch_norm_scores_as_rank_0s(ranks, wrapped_by):
    if wrapped_by == "the user" and ranks.backend not in ("gloo", "nccl"):
        wrapped_by = "nobody"

    def job():
        model = bare = nn.BatchNorm1d(1).to(world().device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if wrapped_by == "parallelize":
            model, optimizer = parallelize(model, optimizer)
        elif wrapped_by == "the user":
            model = nn.parallel.DistributedDataParallel(model)

        def train():
            model.train()(on_device([[0.0], [10.0 + 10 * world().rank]])).sum().backward()

        train()
        # The last rank gets no batch.
        data = TensorDataset(torch.arange(world().size - 1.0)[:, None], torch.zeros(world().size - 1))
        alone = create_supervised_evaluator(copy.deepcopy(bare), {"mae": MeanAbsoluteError(group=local())})
        own = evaluate(alone, eval_loader(data, 1, group=local()), group=local())
        evaluator = create_supervised_evaluator(model, {"mae": MeanAbsoluteError()})
        together = evaluate(evaluator, eval_loader(data, 1), model=model if wrapped_by == "nobody" else None)
        train()
        return own, together

    own, together = zip(*ranks.run(job), strict=True)
    assert own[0] != own[1]
    assert together == (own[0],) * ranks.size


@pytest.mark.ranks(min_size=2)
def test_one_ranks_bad_batch_is_an_error_on_all_and_the_next_run_works(ranks):
    def job():
        evaluator = evaluator_of(MeanAbsoluteError())
        error = error_of(evaluate, evaluator, [([0, 0], [1, 2, 3] if world().rank == 1 else [1, 2])])
        return error, evaluate(evaluator, [([0], [3])])

    for rank, (error, afterwards) in enumerate(ranks.run(job)):
        assert error.startswith("ValueError" if rank == 1 else "RankFailedError: Rank 1 failed")
        assert "same shape, got (2,) and (3,)" in error
        assert afterwards == {"result": 3}


@pytest.mark.slow
@pytest.mark.ranks(min_size=2, max_size=2)
def test_a_failure_ends_a_long_evaluation_on_the_other_ranks(ranks):
    def endless():
        while world().rank != 1:
            time.sleep(0.05)
            yield [0], [1]
        raise OSError("unreadable image")

    errors = ranks.run(lambda: error_of(evaluate, evaluator_of(MeanAbsoluteError()), endless()))
    assert all("OSError: unreadable image" in error for error in errors)


@pytest.mark.ranks(min_size=2)
def test_an_evaluator_that_one_rank_terminates_gives_no_stale_number(ranks):
    def job():
        evaluator = evaluator_of(MeanAbsoluteError())
        evaluate(evaluator, [([0], [1])])
        if world().rank == 1:
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: evaluator.terminate())
        return error_of(evaluate, evaluator, [([0], [2])])

    assert all("rank 1: the end of evaluate" in error for error in ranks.run(job))


def test_validation_runs_at_its_event(ranks):
    def job():
        trainer, seen = Engine(lambda engine, batch: None), []
        evaluator = evaluator_of(Accuracy())
        evaluator.on(Events.COMPLETED)(
            lambda: seen.append((trainer.state.epoch, evaluator.state.metrics["result"]))
        )
        Validation(evaluator, eval_loader(FOUR_OF_FIVE, 2), event=Events.EPOCH_COMPLETED(every=2)).attach(
            trainer
        )
        trainer.run([0], max_epochs=5)
        return seen

    assert ranks.run(job) == [[(2, 0.8), (4, 0.8)]] * ranks.size
