import time

import pytest
from ignite.engine import Engine, Events

from instep.distributed import world
from instep.handlers import StopReason, TimeLimit

from helpers import mine


def attach(handler, trainer):
    handler.attach(trainer)


def add_as_in_ignite(handler, trainer):
    trainer.add_event_handler(Events.ITERATION_COMPLETED, handler)


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("add", [attach, add_as_in_ignite])
def test_ranks_that_started_apart_stop_at_one_step(ranks, add):
    def job():
        trainer, limit = Engine(lambda engine, batch: time.sleep(0.001)), TimeLimit(1000.05)
        # Rank 1 has been running for 1000 s longer than the others.
        limit.start_time -= mine([0, 1000], 0)
        add(limit, trainer)
        state = trainer.run(range(10_000))
        return state.iteration, state.stop_reason, time.time() - limit.start_time

    steps, reasons, elapsed = zip(*ranks.run(job), strict=True)
    assert len(set(steps)) == 1
    assert set(reasons) == {StopReason("TimeLimit", "the limit of 1000.05 s has passed on rank 1", (1,))}
    assert elapsed[1] > 1000.05


@pytest.mark.slow
@pytest.mark.ranks(min_size=2, max_size=2)
def test_ranks_that_really_started_a_second_apart_stop_at_one_step(ranks):
    def job():
        time.sleep(world().rank)
        trainer = Engine(lambda engine, batch: time.sleep(0.01))
        TimeLimit(1.3).attach(trainer)
        state = trainer.run(range(10_000))
        return state.iteration, state.stop_reason.handler

    first, second = ranks.run(job)
    assert first == second
    assert first[1] == "TimeLimit"


def test_a_run_inside_the_limit_is_left_alone(ranks):
    def job():
        trainer = Engine(lambda engine, batch: None)
        TimeLimit().attach(trainer)
        state = trainer.run(range(7), max_epochs=3)
        return state.iteration, state.stop_reason

    assert ranks.run(job) == [(21, None)] * ranks.size


def limit_that_passes_at(step, **options):
    limit = TimeLimit(1000)

    def work(engine, batch):
        if engine.state.iteration == step:
            limit.start_time -= 1001

    trainer = Engine(work)
    limit.attach(trainer, **options)
    return trainer


def test_one_rank_stops_at_the_very_next_step():
    assert limit_that_passes_at(41).run(range(100)).iteration == 41


def test_an_event_says_where_it_may_stop():
    trainer = limit_that_passes_at(13, event=Events.EPOCH_COMPLETED)
    assert trainer.run(range(10), max_epochs=5).iteration == 20


@pytest.mark.parametrize(
    ("limit", "error"),
    [(0, ValueError), (-1, ValueError), (float("nan"), ValueError), (None, TypeError), ("1h", TypeError)],
)
def test_a_bad_limit_is_refused(limit, error):
    with pytest.raises(error, match="limit_sec must be"):
        TimeLimit(limit)
