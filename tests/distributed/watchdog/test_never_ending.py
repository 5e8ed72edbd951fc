"""A wait that can never end ends the job at the warning time, with the report and the cure."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

from instep.distributed import DeadlineError, OutOfStepError, world
from instep.distributed.discovery import resolve
from instep.handlers import ModelCheckpoint

from helpers import error_of, mine
from lines import line, own_input, sgd
from watching import backward, line_of, own_collective, squeeze, trainer_of

# On the other backends gradients go through the exchange, which finds all of this at once.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.ranks(backends=["gloo", "horovod"], min_size=2),
    pytest.mark.filterwarnings("ignore::instep.distributed.LateRankWarning"),
]


def ending_of(ranks, job):
    with pytest.raises(DeadlineError, match="These waits can never end") as caught:
        ranks.run(job)
    return squeeze(str(caught.value))


def test_unequal_numbers_of_steps(ranks, reports):
    text = ending_of(ranks, lambda: trainer_of(backward).run(range(mine([5], 6))).iteration)
    assert "rank 0 | has finished, after iteration 5\n" in text
    assert f" in gradient averaging, iteration 6 | {line_of(backward, 'backward')}" in text
    assert "the same number of steps" in text
    assert "These waits can never end" in reports.all[-1]


@pytest.mark.ranks(backends=["gloo"], max_size=2)
@pytest.mark.parametrize(("uses_engine", "counts"), [(True, "iteration"), (False, "step")])
def test_unequal_steps_with_the_users_own_ddp(ranks, reports, uses_engine, counts):
    def job():
        model = torch.nn.parallel.DistributedDataParallel(line(1.0))
        optimizer, batches = sgd(model), range(mine([5], 6))

        def step(engine, batch):
            model(own_input()).sum().backward()
            optimizer.step()

        Engine(step).run(batches) if uses_engine else [step(None, batch) for batch in batches]

    text = ending_of(ranks, job)
    assert (
        f"rank 0 | has finished, after {counts} 5\n  rank 1 | waits in gradient averaging, {counts} 6" in text
    )


@pytest.mark.ranks(backends=["gloo"], max_size=2)
@pytest.mark.parametrize("layers", [1, 3], ids=["one bucket", "several buckets"])
def test_unequal_steps_before_the_users_own_barrier(ranks, reports, layers):
    def job():
        layers_of_1_mb = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(layers)))
        model = torch.nn.parallel.DistributedDataParallel(layers_of_1_mb, bucket_cap_mb=1 + 9 * (layers == 1))
        Engine(lambda *_: model(torch.ones(512)).sum().backward()).run(range(mine([5], 6)))
        dist.barrier()

    text = ending_of(ranks, job)
    assert "rank 0 | waits in barrier |" in text
    assert "rank 1 | waits in gradient averaging, iteration 6" in text


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_operations_that_do_not_pair(ranks, reports):
    text = ending_of(ranks, lambda: dist.all_reduce(torch.ones(1)) if world().rank else dist.barrier())
    assert re.search(r"(?s)waits in barrier.*waits in all_reduce", text)


def test_a_skipped_backward_pass(ranks, reports):
    def step(engine, loss):
        if (world().rank, engine.state.iteration) != (1, 4):
            backward(engine, loss)

    def job():
        trainer = trainer_of(step)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: world().barrier())
        trainer.run(range(6))

    text = ending_of(ranks, job)
    assert f" in gradient averaging, iteration 4 | {line_of(backward, 'backward')}" in text
    assert re.search(r"rank 1 \| waits in barrier, iteration 4 \| test_never_ending.py:\d+", text)


def test_a_checkpoint_on_rank_0_alone(ranks, reports, tmp_path):
    def job():
        trainer = trainer_of(backward)
        if world().rank == 0:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, ModelCheckpoint(tmp_path), {"m": trainer.model})
        trainer.run(range(3), max_epochs=2)

    text = ending_of(ranks, job)
    assert re.search(r"rank 0 \| waits in .*Checkpoint.*, iteration 3 \|", text)
    assert "pass group=local()" in text
    assert "to the loader and the metrics too" in text


def test_a_collective_of_the_users_that_one_rank_leaves_out(ranks, reports):
    text = ending_of(ranks, lambda: own_collective() if world().rank else None)
    assert "rank 0 | has finished\n" in text


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_a_circle_of_the_users_collectives(ranks, reports):
    def job():
        groups = [dist.new_group(), dist.new_group()]
        dist.all_reduce(torch.ones(1), group=groups[world().rank])

    text = ending_of(ranks, job)
    assert "ranks 0, 1 | wait in all_reduce" in text
    assert "The ranks are waiting for each other." in text


@pytest.mark.ranks(backends=["gloo"], min_size=3)
def test_a_circle_in_a_subgroup_while_another_rank_works(ranks, reports):
    def job():
        pair = dist.new_group([0, 1])
        [lambda: dist.barrier(pair), lambda: resolve(pair).barrier(), lambda: time.sleep(600)][world().rank]()

    assert "rank 2 | is in no collective" in ending_of(ranks, job)


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_a_circle_that_closes_after_the_first_report(ranks, reports):
    def job():
        if world().rank == 1:
            reports.block()
        error_of(world().barrier) if world().rank == 1 else dist.barrier()

    ending_of(ranks, job)
    assert "The wait goes on" in reports.all[0]


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_a_broadcast_that_meets_another_operation_is_only_reported(ranks, reports, monkeypatch):
    def job():
        dist.all_reduce(torch.ones(1)) if world().rank else dist.broadcast(torch.ones(1), 1)

    monkeypatch.setenv("INSTEP_WATCHDOG", "end")
    monkeypatch.setenv("INSTEP_TIMEOUT", "2")
    with pytest.raises(OutOfStepError, match=r"(?s)waits in broadcast.*waits in all_reduce.*may differ"):
        ranks.run(job)
