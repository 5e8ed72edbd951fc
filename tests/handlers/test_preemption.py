import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from ignite.engine import Engine, Events

from instep.distributed import launch, world
from instep.handlers import Checkpoint, EarlyStopping, Preemption, TerminateOnNan
from instep.handlers.preemption import handler as preemption

from helpers import error_of

SHARE_A_PROCESS = ("threads", "xla")


def signalled_at(*steps, number=signal.SIGTERM, rank=0):
    def work(engine, batch):
        if engine.state.iteration in steps and world().rank == rank:
            os.kill(os.getpid(), number)
        time.sleep(0.001)
        return batch

    return Engine(work)


@pytest.fixture
def heard():
    """What reaches a handler of SIGTERM that was set before the test's own."""
    numbers = []
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGTERM, earlier)


@pytest.mark.parametrize("steps", [(9,), (9, 10)], ids=["once", "twice"])
def test_a_signal_to_one_rank_saves_and_stops_all(ranks, steps):
    last = ranks.size - 1

    def job():
        before = signal.getsignal(signal.SIGTERM)
        world().barrier()
        trainer, saved = signalled_at(*steps, rank=last), []
        Preemption(lambda engine: saved.append(engine.state.iteration)).attach(trainer)
        state = trainer.run(range(10_000))
        world().barrier()
        assert signal.getsignal(signal.SIGTERM) == before
        return state.iteration, saved, state.stop_reason

    results = ranks.run(job)
    step, saved, reason = results[0]
    assert results == [results[0]] * ranks.size
    assert 9 <= step < 10_000
    assert saved == [step]
    assert reason.handler == "Preemption"
    if ranks.backend not in SHARE_A_PROCESS:
        assert (reason.message, reason.ranks) == (f"SIGTERM was received on rank {last}", (last,))


@pytest.mark.ranks(min_size=2)
def test_a_failed_save_is_an_error_on_all_ranks(ranks):
    def save(engine):
        if world().rank == 0:
            raise OSError("no room")
        world().barrier()

    def job():
        trainer = signalled_at(2)
        Preemption(save).attach(trainer)
        return error_of(trainer.run, range(10_000))

    assert all("OSError: no room" in error for error in ranks.run(job))


@pytest.mark.parametrize("code", [0, 75])
def test_the_job_exits_with_the_code_once_every_rank_has_ended(ranks, tmp_path, code):
    def job(steps, *signal_at):
        trainer = signalled_at(*signal_at, rank=world().size - 1)
        Checkpoint({"trainer": trainer}, tmp_path / "run", resume=True)
        Preemption(exit_code=code).attach(trainer)

        @trainer.on(Events.COMPLETED)
        def finish():
            time.sleep(0.05 * world().rank)
            (tmp_path / f"ended{world().rank}").touch()

        try:
            return trainer.run(range(steps), max_epochs=2).epoch
        except SystemExit:
            assert len(list(tmp_path.glob("ended*"))) == world().size
            raise

    with pytest.raises(SystemExit) as raised:
        ranks.run(job, 200, 3)
    assert raised.value.code == code
    assert len(list((tmp_path / "run").iterdir())) == 1
    assert ranks.run(job, 200) == [2] * ranks.size
    assert ranks.warnings == [[]] * ranks.size


def test_a_run_that_stops_for_a_weightier_reason_does_not_exit():
    trainer = signalled_at(2)
    Preemption(exit_code=75).attach(trainer)
    TerminateOnNan().attach(trainer)
    assert trainer.run([1.0, math.nan, 1.0]).stop_reason.handler == "TerminateOnNan"


@pytest.mark.parametrize("code", [-1, 256, True, "75"])
def test_a_bad_exit_code_is_refused(code):
    with pytest.raises((TypeError, ValueError), match="exit_code must be"):
        Preemption(exit_code=code)


@pytest.mark.parametrize("is_slow", [False, True])
def test_it_says_so_while_a_stop_is_held_up(monkeypatch, caplog, is_slow):
    monkeypatch.setattr(preemption, "_SECONDS_UNTIL_LATE", 0.05 if is_slow else 10)
    trainer = signalled_at(1)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(0.3 * is_slow))
    Preemption().attach(trainer)
    trainer.run(range(5))
    assert ("still waiting for a validation" in caplog.text) == is_slow


def test_nothing_is_saved_without_a_signal():
    trainer, saved = signalled_at(), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.terminate())
    Preemption(saved.append).attach(trainer)
    assert trainer.run(range(5)).stop_reason is None
    assert saved == []


def test_the_earlier_handler_hears_each_signal_too(heard):
    trainer = signalled_at(2)
    Preemption(lambda engine: signal.raise_signal(signal.SIGTERM)).attach(trainer)
    assert trainer.run(range(5)).iteration == 2
    assert heard == [signal.SIGTERM] * 2


def test_a_stopped_run_can_go_on_though_the_signal_came_again_during_the_save():
    trainer = signalled_at(2)
    Preemption(lambda engine: signal.raise_signal(signal.SIGTERM)).attach(trainer)
    assert trainer.run(range(5), max_epochs=2).iteration == 2
    state = trainer.run(range(5), max_epochs=2)
    assert (state.epoch, state.stop_reason) == (2, None)


def test_a_signal_that_is_too_late_for_one_run_stops_the_next():
    trainer = signalled_at()
    Preemption().attach(trainer)
    with trainer.add_event_handler(Events.COMPLETED, lambda: signal.raise_signal(signal.SIGTERM)):
        assert trainer.run(range(5)).stop_reason is None
    assert trainer.run(range(5)).iteration == 1


@pytest.mark.parametrize("can_interrupt", [True, False])
@pytest.mark.parametrize(
    "end",
    [lambda engine: None, lambda engine: 1 / 0, lambda engine: engine.terminate(skip_completed=True)],
    ids=["completed", "exception", "skip_completed"],
)
def test_it_listens_only_while_the_engine_runs(heard, end, can_interrupt):
    before, during = signal.getsignal(signal.SIGTERM), []
    trainer = Engine(lambda engine, batch: during.append(signal.getsignal(signal.SIGTERM)))
    trainer.interrupt_resume_enabled = can_interrupt
    trainer.add_event_handler(Events.ITERATION_COMPLETED, end)
    Preemption().attach(trainer)
    assert signal.getsignal(signal.SIGTERM) is before
    error_of(trainer.run, [0])
    assert during[0] is not before
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_handler_that_is_set_during_the_run_stays(heard):
    trainer = Engine(lambda engine, batch: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    Preemption().attach(trainer)
    trainer.run([0])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN


@pytest.mark.parametrize("signals", ["SIGINT", 2, [signal.SIGUSR1, "SIGINT"]])
def test_other_signals_by_name_or_number(signals):
    trainer = signalled_at(2, number=signal.SIGINT)
    Preemption(signals=signals).attach(trainer)
    assert trainer.run(range(5)).stop_reason.message == "SIGINT was received on rank 0"


@pytest.mark.parametrize(
    ("signals", "text"),
    [
        ("TERM", "got 'TERM'"),
        (999, "got 999"),
        (True, "got True"),
        (None, "got None"),
        ([], "at least one"),
        (signal.SIGKILL, "SIGKILL cannot be caught"),
    ],
)
def test_bad_signals_are_refused(signals, text):
    with pytest.raises(ValueError, match=text):
        Preemption(signals=signals)


def test_the_checkpoint_must_be_callable():
    with pytest.raises(TypeError, match="checkpoint must be callable, got 'runs/'"):
        Preemption("runs/")


@pytest.mark.parametrize("order", [list, reversed])
def test_a_run_that_diverged_at_the_same_step_is_not_saved(order):
    trainer, saved = signalled_at(2), []
    for handler in order([Preemption(saved.append), TerminateOnNan()]):
        handler.attach(trainer)
    assert trainer.run([1.0, math.nan, 1.0]).stop_reason.handler == "TerminateOnNan"
    assert saved == []


@pytest.mark.parametrize("order", [list, reversed])
def test_an_early_stop_at_the_same_epoch_is_saved_as_one(order):
    trainer, saved = signalled_at(), []
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=2), lambda: signal.raise_signal(signal.SIGTERM))
    saving = Preemption(lambda engine: saved.append(engine.state.stop_reason.handler))
    for handler in order([saving, EarlyStopping(1, lambda engine: 0.5, trainer)]):
        handler.attach(trainer)
    assert trainer.run([0], max_epochs=5).epoch == 2
    assert saved == ["EarlyStopping"]


def test_a_thread_that_launch_did_not_start_gets_a_warning():
    trainer = signalled_at()
    Preemption().attach(trainer)
    thread = threading.Thread(target=trainer.run, args=(range(3),))
    with pytest.warns(UserWarning, match="cannot hear signals"):
        thread.start()
        thread.join()
    assert trainer.state.iteration == 3


def test_a_child_that_is_forked_during_the_run_can_still_be_ended():
    context = multiprocessing.get_context("fork")

    def idle(is_up):
        is_up.set()
        for _ in range(300):
            time.sleep(0.1)

    def work(engine, batch):
        is_up = context.Event()
        child = context.Process(target=idle, args=(is_up,))
        child.start()
        is_up.wait()
        child.terminate()
        child.join()
        return child.exitcode

    trainer = Engine(work)
    Preemption().attach(trainer)
    assert trainer.run([0]).output == -signal.SIGTERM


def test_launch_lets_ranks_that_are_threads_hear_a_signal():
    def job():
        trainer = signalled_at(3, rank=1)
        Preemption().attach(trainer)
        return trainer.run(range(10_000)).stop_reason.handler

    before = signal.getsignal(signal.SIGTERM)
    assert launch(job, backend="threads", nprocs=3) == ["Preemption"] * 3
    assert signal.getsignal(signal.SIGTERM) == before


LAUNCHED = """
import os, time

from ignite.engine import Engine, Events

from instep.distributed import launch, train_loader
from instep.handlers import Preemption


def train():
    trainer = Engine(lambda engine, batch: time.sleep(0.01))
    trainer.on(Events.ITERATION_COMPLETED(once=3))(lambda: os.write(1, b"%d\\n" % os.getpgrp()))
    Preemption().attach(trainer)
    state = trainer.run(train_loader(range(100), 2, num_workers=1), max_epochs=200)
    return state.iteration, state.stop_reason.handler


if __name__ == "__main__":
    first, second = launch(train, backend="gloo", nprocs=2)
    print(first == second, first[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", ["the launcher", "a rank and its loader's worker"])
def test_a_notice_from_outside_stops_a_launched_job(tmp_path, target):
    (tmp_path / "job.py").write_text(LAUNCHED)
    with subprocess.Popen([sys.executable, tmp_path / "job.py"], stdout=subprocess.PIPE, text=True) as job:
        try:
            groups = [int(job.stdout.readline()) for _ in range(2)]
            os.kill(job.pid if target == "the launcher" else -groups[0], signal.SIGTERM)
            assert job.stdout.read() == "True Preemption\n"
            assert job.wait() == 0
        finally:
            job.kill()
