"""`Every`. In most tests each rank has a clock of its own, which only its steps and handlers move."""

import math
import threading
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
from ignite.engine import Engine, EventEnum, Events

from instep.distributed import launch, world
from instep.handlers import Checkpoint, Every, ProgressBar, RankZero, TensorBoard, Validation, evaluate, every
from instep.handlers.engine import internals

from checkpoints import counting_job, names_in
from event_files import steps
from helpers import exchanges_so_far

STEP = Events.ITERATION_COMPLETED


class Clock(threading.local):
    now = 0.0

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(every, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(internals, "seconds_running", lambda engine: clock.now)
    return clock


def steps_at(engine, event):
    seen = []
    engine.add_event_handler(event, lambda: seen.append(engine.state.iteration))
    return seen


def on_threads(job, size):
    first, *others = launch(job, backend="threads", nprocs=size)
    assert others == [first] * (size - 1)
    return first


def test_checkpoints_validations_and_plain_handlers_share_one_object(ranks, tmp_path):
    def job():
        (trainer, model), evaluator = counting_job(), Engine(lambda engine, batch: None)
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: time.sleep(0.001 * (1 + world().rank)))
        event, validated = STEP(Every(seconds=0.03)), []
        seen = steps_at(trainer, event)
        Checkpoint({"model": model}, tmp_path, n_saved=None).attach(trainer, event=event)
        Validation(evaluator, [0], event=event).attach(trainer)
        evaluator.add_event_handler(Events.COMPLETED, lambda: validated.append(trainer.state.iteration))
        trainer.run(range(50), max_epochs=2)
        return seen, validated

    results = ranks.run(job)
    seen = results[0][0]
    assert len(seen) >= 2
    assert results == [(seen, seen)] * ranks.size
    assert names_in(tmp_path) == sorted(f"model_{step}.pt" for step in seen)
    assert ranks.warnings == [[]] * ranks.size


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("interval", [10, 64, 500])
def test_it_is_on_time_by_the_clock_that_is_ahead_with_few_exchanges(clock, size, interval):
    def job():
        trainer = Engine(lambda engine, batch: clock.wait(1 / (size - world().rank)))
        seen, before = steps_at(trainer, STEP(Every(interval))), exchanges_so_far()
        trainer.run(range(1000))
        return seen, exchanges_so_far() - before

    seen, exchanges = on_threads(job, size)
    assert seen == list(range(interval, 1001, interval))
    assert exchanges <= len(seen) + 15


def test_the_arguments_add_up(clock):
    trainer = Engine(lambda engine, batch: clock.wait(30))
    seen = steps_at(trainer, STEP(Every(seconds=30, minutes=1, hours=0.5)))
    trainer.run(range(130))
    assert seen == [63, 126]


@pytest.mark.parametrize("size", [1, 2])
def test_a_handler_that_takes_longer_than_the_interval_leaves_time_to_train(clock, size):
    def job():
        trainer, event = Engine(lambda engine, batch: clock.wait(1)), STEP(Every(10))
        trainer.add_event_handler(event, lambda: clock.wait(100))
        seen = steps_at(trainer, event)
        trainer.run(range(35))
        return seen

    assert on_threads(job, size) == [10, 20, 30]


def test_steps_that_turn_slow_are_caught_up_with(clock):
    def job():
        trainer = Engine(lambda engine, batch: clock.wait(1e-4 if batch < 500 else 1))
        seen = steps_at(trainer, STEP(Every(10)))
        trainer.run(range(800))
        return seen

    seen = on_threads(job, 2)
    assert 510 <= seen[0] <= 610
    assert {later - earlier for earlier, later in pairwise(seen[2:])} == {10}


def test_one_object_serves_several_events_and_engines(clock):
    class Own(EventEnum):
        FIRED = "fired"

    shared = Every(25)

    def job():
        trainer, evaluator = Engine(lambda engine, batch: clock.wait(1)), Engine(lambda engine, batch: None)
        trainer.register_events(*Own)
        first = steps_at(trainer, STEP(shared))
        trainer.add_event_handler(STEP(every=3), lambda: trainer.fire_event(Own.FIRED))
        second, epochs, runs = (
            steps_at(trainer, STEP(shared)),
            steps_at(trainer, Events.EPOCH_COMPLETED(shared)),
            [],
        )
        evaluator.add_event_handler(Events.COMPLETED(shared), lambda: runs.append(trainer.state.iteration))
        Validation(evaluator, [0]).attach(trainer)
        trainer.run(range(10), max_epochs=7)
        return first, second, epochs, runs

    assert on_threads(job, 2) == ([25, 50], [25, 50], [30, 60], [30, 60])


@pytest.mark.parametrize("can_interrupt", [True, False])
def test_the_time_counts_from_the_start_of_the_run(can_interrupt):
    def epochs_let_through(before, during):
        trainer = Engine(lambda engine, batch: time.sleep(during))
        trainer.interrupt_resume_enabled = can_interrupt
        seen = steps_at(trainer, Events.EPOCH_COMPLETED(Every(0.25)))
        time.sleep(before)
        trainer.run([0])
        return seen

    assert (epochs_let_through(0.3, 0), epochs_let_through(0, 0.3)) == ([], [1])


@pytest.mark.ranks(min_size=2)
def test_handlers_that_report_go_by_their_own_clock(ranks, tmp_path):
    def job():
        trainer, event, seen = Engine(lambda engine, batch: time.sleep(0.002) or 1.0), STEP(Every(1e-3)), []
        before = exchanges_so_far()
        RankZero(lambda: lambda: seen.append(trainer.state.iteration), event=event).attach(trainer)
        if world().rank == 0:
            TensorBoard(tmp_path, event=event | Events.EPOCH_STARTED(once=9)).attach(trainer)
            ProgressBar().attach(trainer, event_name=event)
        trainer.run(range(3))
        return seen, exchanges_so_far() - before

    assert ranks.run(job) == [([1, 2, 3], 0)] + [([], 0)] * (ranks.size - 1)
    assert steps(tmp_path) == {"train/loss": [1, 2, 3]}


@pytest.mark.ranks(min_size=2)
def test_an_evaluators_ranks_may_have_different_numbers_of_steps(ranks):
    def job():
        evaluator = Engine(lambda engine, batch: time.sleep(0.002))
        seen = steps_at(evaluator, STEP(Every(1e-3)))
        evaluate(evaluator, range(world().rank))
        return len(seen)

    assert ranks.run(job) == list(range(ranks.size))


@pytest.mark.parametrize(
    "options", [{}, {"seconds": -1}, {"minutes": "1"}, {"hours": math.inf}, {"hours": math.nan}]
)
def test_bad_times_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"must be|finite time above 0"):
        Every(**options)
