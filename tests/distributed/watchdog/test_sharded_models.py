"""Ranks that are left waiting inside a sharded model are reported."""

import pytest
import torch
from ignite.engine import Engine

from instep.distributed import DeadlineError, eval_loader, world
from instep.handlers import evaluate
from instep.metrics import MeanAbsoluteError

from helpers import error_of
from meshes import nested, network, samples
from watching import squeeze

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2),
    pytest.mark.filterwarnings("ignore::instep.distributed.LateRankWarning"),
]


def evaluator_that_fails_on(bad_rank):
    model = nested(network())

    @torch.no_grad()
    def step(engine, batch):
        if world().rank == bad_rank:
            raise OSError("unreadable image")
        return model(batch[0]), batch[1]

    evaluator = Engine(step)
    MeanAbsoluteError().attach(evaluator, "error")
    return evaluator


def test_a_bare_run_with_unequal_numbers_of_batches(ranks, reports):
    with pytest.raises(DeadlineError, match="These waits can never end") as caught:
        ranks.run(lambda: evaluator_that_fails_on(None).run(eval_loader(samples(5), 2)).metrics)
    text = squeeze(str(caught.value))
    assert "rank 0 | waits in all_gather" in text
    assert "rank 1 | waits in compute of MeanAbsoluteError" in text
    assert "evaluate keeps the ranks of a sharded model in step" in text


def test_an_exception_inside_the_step_that_is_caught(ranks, reports):
    with pytest.raises(DeadlineError, match="These waits can never end") as caught:
        ranks.run(lambda: error_of(evaluate, evaluator_that_fails_on(1), eval_loader(samples(5), 2)))
    assert "rank 0 | waits in all_gather" in squeeze(str(caught.value))
