"""When the ranks check. Each rank has a clock of its own, which only its steps and validations move."""

import logging
import threading
from itertools import pairwise
from types import SimpleNamespace

import pytest
from ignite.engine import Engine, Events

from instep.distributed import launch, world
from instep.handlers.engine import polling

from helpers import error_of, exchanges_so_far


def poller(name, look):
    return polling.StopPoller(SimpleNamespace(logger=logging.getLogger(), _cause_to_stop=look), name, 0, None)


@pytest.fixture
def simulate(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def job(step_seconds, validation_seconds, cause_at, run):
        clock.now, checks = 0.0, []

        def work(engine, batch):
            clock.now += step_seconds(engine.state.iteration)

        def validate():
            clock.now += validation_seconds

        def look():
            checks.append(SimpleNamespace(step=trainer.state.iteration, time=clock.now))
            return "a cause" if world().rank == 1 and clock.now >= cause_at else None

        trainer = Engine(work)
        poller("Test", look).attach(trainer)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, validate)
        state = trainer.run(**run)
        return SimpleNamespace(checks=checks, now=clock.now, step=state.iteration, reason=state.stop_reason)

    def on_two_ranks(step_seconds, validation_seconds=0.0, cause_at=1e9, **run):
        first, second = launch(
            job, step_seconds, validation_seconds, cause_at, run, backend="threads", nprocs=2
        )
        assert [check.step for check in first.checks] == [check.step for check in second.checks]
        assert (first.step, first.reason) == (second.step, second.reason)
        return second

    return on_two_ranks


def gaps(checks):
    return [later.time - earlier.time for earlier, later in pairwise(checks)]


@pytest.mark.parametrize("epoch_length", [1, 7, 25, 3000])
def test_about_two_checks_a_second(simulate, epoch_length):
    run = simulate(lambda step: 0.01, epoch_length=epoch_length, max_epochs=3000 // epoch_length)
    assert len(run.checks) <= 3.5 * run.now
    assert max(gaps(run.checks)) <= 0.501


def test_the_slowest_rank_sets_the_pace(simulate):
    run = simulate(lambda step: [0.001, 0.1][world().rank], epoch_length=200)
    assert max(gaps(run.checks)) <= 0.501


def test_slow_steps_are_each_checked(simulate):
    assert [check.step for check in simulate(lambda step: 2.0, epoch_length=4).checks] == [1, 2, 3, 4, 4]


def test_steps_that_turn_slow_are_caught_up_with(simulate):
    run = simulate(lambda step: 1e-5 if step <= 1000 else 1.0, epoch_length=1200)
    assert set(range(1102, 1201)) <= {check.step for check in run.checks}


def test_steps_that_slow_down_by_degrees_are_followed(simulate):
    run = simulate(lambda step: 0.01 * 1.005**step, epoch_length=600)
    assert max(gaps(run.checks)) < 0.7


@pytest.mark.parametrize("epoch_length", [3, 200])
@pytest.mark.parametrize("epoch", [1, 2, 5])
def test_a_cause_just_before_a_long_validation_stops_before_it(simulate, epoch_length, epoch):
    start = epoch * (epoch_length * 0.01 + 60) - 60
    run = simulate(lambda step: 0.01, 60, start - 0.005, epoch_length=epoch_length, max_epochs=9)
    assert (run.step, run.now) == (epoch * epoch_length, pytest.approx(start))


@pytest.mark.parametrize("epoch_length", [3, 200])
@pytest.mark.parametrize("epoch", [1, 2, 5])
def test_a_cause_during_a_long_validation_stops_right_after_it(simulate, epoch_length, epoch):
    end = epoch * (epoch_length * 0.01 + 60)
    run = simulate(lambda step: 0.01, 60, end - 30, epoch_length=epoch_length, max_epochs=9)
    assert (run.step, run.now) == (epoch * epoch_length, pytest.approx(end))


@pytest.mark.parametrize("length", [{"max_epochs": 23}, {"max_iters": 227}])
def test_a_cause_at_the_last_step_is_not_missed(simulate, length):
    last = length.get("max_iters", 230)
    run = simulate(lambda step: 0.01, 0, last * 0.01 - 0.005, epoch_length=10, **length)
    assert (run.step, run.reason.ranks) == (last, (1,))


def test_ranks_that_left_a_run_at_different_steps_agree_in_the_next():
    def job():
        watch = poller("Test", lambda: None)
        # As after an exception between two checks.
        watch._steps.start(5 + world().rank)
        trainer = Engine(lambda engine, batch: world().barrier())
        watch.attach(trainer)
        return error_of(trainer.run, range(20))

    assert launch(job, backend="threads", nprocs=2) == [None, None]


@pytest.mark.ranks(min_size=2)
def test_handlers_on_one_engine_share_their_exchanges_in_any_order(ranks):
    def job():
        trainer, before = Engine(lambda engine, batch: None), exchanges_so_far()
        causes = {"First": None, "Second": "a cause" if world().rank == 1 else None}
        for name in sorted(causes, reverse=world().rank % 2):
            poller(name, lambda name=name: causes[name]).attach(trainer)
        reason = trainer.run(range(5)).stop_reason
        return reason.handler, reason.ranks, exchanges_so_far() - before

    assert ranks.run(job) == [("Second", (1,), 1)] * ranks.size
