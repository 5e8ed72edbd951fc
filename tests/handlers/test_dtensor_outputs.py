"""Handlers that read a step's output, when that is a DTensor."""

import io
import math

import pytest
import torch
from ignite.engine import Engine
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from instep.distributed import local, world
from instep.handlers import EarlyStopping, ProgressBar, TerminateOnNan

from helpers import error_of, mine
from meshes import line_mesh, square_mesh, square_of_ranks  # noqa: F401

pytestmark = [
    pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2),
    pytest.mark.filterwarnings("error"),
]


def trainer_of(placement, mesh):
    """Its batches are this rank's part of the loss."""
    return Engine(
        lambda _, part: DTensor.from_local(torch.tensor(part, requires_grad=True), mesh, [placement])
    )


@pytest.mark.parametrize("placement", [Partial(), Shard(0)], ids=str)
@pytest.mark.parametrize(("bad", "words"), [(math.nan, "a NaN"), (-math.inf, "an infinity")])
def test_a_bad_value_in_one_ranks_part_stops_all(ranks, placement, bad, words):
    def job():
        trainer = trainer_of(placement, line_mesh())
        TerminateOnNan(group=local()).attach(trainer)
        state = trainer.run([[1.0], [mine([1.0, bad])], [1.0]])
        return state.iteration, state.stop_reason.message

    assert ranks.run(job) == [(2, f"output has {words} on rank 0")] * 2


def test_a_handler_takes_a_dimension_of_a_mesh_as_its_group(square):
    def job():
        trainer = trainer_of(Replicate(), square_mesh()["tp"])
        TerminateOnNan(group=square_mesh()["dp"]).attach(trainer)
        state = trainer.run([1.0, mine([1.0, 1.0], math.nan), 1.0])
        return state.iteration, state.stop_reason.ranks

    assert square.run(job) == [(2, (1,))] * 4


def test_a_score_is_the_whole_value(ranks):
    def job():
        trainer = trainer_of(Partial(), line_mesh())
        stopper = EarlyStopping(5, lambda engine: engine.state.output, trainer)
        stopper.attach(trainer)
        trainer.run([mine([1.0, 4.0])])
        return stopper.best_score

    assert ranks.run(job) == [5, 5]


def last_line_of_bar(placement):
    trainer, file = trainer_of(placement, line_mesh()), io.StringIO()
    ProgressBar(persist=True, file=file).attach(trainer)
    trainer.run([2.5])
    return file.getvalue()


@pytest.mark.parametrize("placement", [Replicate(), Partial("avg")], ids=str)
def test_the_bar_shows_a_loss_that_rank_0_knows(ranks, placement):
    assert "[1/1], loss=2.5 [" in ranks.run(last_line_of_bar, placement)[0]


def test_the_bar_does_not_show_one_term_as_the_sum(ranks):
    with pytest.warns(UserWarning, match="loss is not reported.*full_tensor"):
        assert "[1/1] [" in ranks.run(last_line_of_bar, Partial())[0]


def test_a_dtensor_is_not_sent(ranks):
    def job():
        return error_of(world().all_reduce, DTensor.from_local(torch.ones(1), line_mesh(), [Shard(0)]))

    assert all("Cannot send a DTensor" in error for error in ranks.run(job))
