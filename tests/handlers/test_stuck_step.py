"""Ctrl-C under `Preemption`, when the run does not reach its next step."""

import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from ignite.engine import Engine, Events

from instep.handlers import Checkpoint, Preemption, Validation
from instep.handlers.preemption import stuck


@pytest.fixture
def press(monkeypatch):
    """Sends a signal after so many seconds of a clock that stands still otherwise. Says if that raised."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(stuck, "time", clock)

    def press(after, number=signal.SIGINT):
        clock.now += after
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt:
            return True
        return False

    return press


def preempted(step, checkpoint=None):
    trainer = Engine(lambda engine, batch: step())
    Preemption(checkpoint, ["SIGINT", "SIGTERM"]).attach(trainer)
    return trainer


def test_a_further_ctrl_c_ends_a_stuck_step_after_two_seconds(press):
    trainer = preempted(lambda: [press(9), press(1), press(0.5), press(0.5)])
    assert trainer.run([0]).output == [False, False, False, True]


def test_other_signals_stay_harmless(press):
    term, interrupt = signal.SIGTERM, signal.SIGINT
    trainer = preempted(lambda: [press(9, each) for each in (term, term, interrupt, term)])
    assert trainer.run([0]).output == [False] * 4


def test_each_run_counts_afresh(press):
    trainer = preempted(lambda: press(9))
    assert [trainer.run([0], max_epochs=epochs).output for epochs in (1, 2)] == [False, False]


def test_a_step_that_has_finished_starts_the_count_again(press):
    trainer, raised = preempted(lambda: raised.append(press(0))), []
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: raised.extend([press(9), press(1), press(1)])
    )
    trainer.run([0])
    assert raised == [False, False, False, True]


def test_a_step_that_has_only_started_does_not(press):
    trainer, raised = preempted(lambda: raised.append(press(9))), []
    trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: raised.append(press(0)))
    trainer.run([0])
    assert raised == [False, True]


@pytest.mark.parametrize("how", ["Validation", "evaluator.run"])
def test_the_steps_of_an_evaluator_count_too(press, how):
    trainer, raised = preempted(lambda: None), []
    evaluator = Engine(lambda engine, presses: raised.extend(press(9) for _ in range(presses)))
    if how == "Validation":
        Validation(evaluator, [1, 1, 0, 2]).attach(trainer)
    else:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1, 1, 0, 2]))
    trainer.run([0])
    assert raised == [False, False, False, True]


@pytest.mark.parametrize("through_checkpoint", [False, True])
def test_a_save_is_not_interrupted(press, through_checkpoint):
    raised = []

    def save(*_):
        raised.extend(press(9) for _ in range(3))

    trainer = preempted(lambda: press(0), None if through_checkpoint else save)
    if through_checkpoint:
        Checkpoint({"trainer": trainer}, save).attach(trainer, event=Events.ITERATION_COMPLETED)
    trainer.run([0])
    assert raised == [False] * 3


STUCK = """
import os, sys, time

from ignite.engine import Engine

from instep.distributed import launch, world
from instep.handlers import Preemption


def step(engine, batch):
    if world().rank == world().size - 1:
        os.write(1, b"stuck\\n")
        time.sleep(600)


def train():
    trainer = Engine(step)
    Preemption(signals="SIGINT").attach(trainer)
    world().barrier()
    trainer.run(range(10))


launch(train, backend="threads", nprocs=3) if sys.argv[1] == "threads" else train()
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["one process", "threads"])
def test_ctrl_c_ends_a_stuck_process(how):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STUCK, how], **pipes) as job:
        try:
            assert job.stdout.readline() == "stuck\n"
            time.sleep(1)
            for pause in (0.2, 3):
                job.send_signal(signal.SIGINT)
                time.sleep(pause)
            assert job.poll() is None
            job.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in job.communicate(timeout=60)[1]
        finally:
            job.kill()
