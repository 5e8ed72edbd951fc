"""ignite's handlers that do not depend on ranks are used as they are, in one job with instep's."""

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import (
    BasicTimeProfiler,
    EMAHandler,
    HandlersTimeProfiler,
    LRScheduler,
    PiecewiseLinear,
    PiecewiseLinearStateScheduler,
    ReduceLROnPlateauScheduler,
    Timer,
)

from instep.distributed import parallelize, world
from instep.handlers import EarlyStopping, ProgressBar, TensorBoard, TerminateOnNan, Validation
from instep.metrics import MeanAbsoluteError

from event_files import scalars
from helpers import on_device


class Job:
    """One weight that starts at 0, with a mean gradient of 1. It is stopped after 3 epochs of 2 steps."""

    def __init__(self, folder):
        self.net = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.net.weight)
        self.model, self.optimizer = parallelize(self.net, torch.optim.SGD(self.net.parameters(), lr=1.0))
        self.trainer = Engine(self.step)
        self.evaluator = Engine(lambda engine, batch: (on_device([1.0]), on_device([0.0])))
        MeanAbsoluteError().attach(self.evaluator, "error")
        Validation(self.evaluator, [0]).attach(self.trainer)
        EarlyStopping(2, "error", mode="min").attach(self.evaluator)
        for handler in (TerminateOnNan(), ProgressBar(), TensorBoard(folder, optimizer=self.optimizer)):
            handler.attach(self.trainer)

    def step(self, engine, batch):
        self.optimizer.zero_grad()
        loss = self.model(on_device([[batch]])).sum()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def run(self):
        self.trainer.run([2.0 + 2 * world().rank - world().size] * 2, max_epochs=9)
        return self.net.weight.item()


def piecewise(job):
    scheduler = PiecewiseLinear(job.optimizer, "lr", [(0, 4.0), (3, 1.0)])
    job.trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)


def of_torch(job):
    scheduler = LRScheduler(torch.optim.lr_scheduler.StepLR(job.optimizer, 2, gamma=0.5))
    job.trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)


def on_plateau(job):
    scheduler = ReduceLROnPlateauScheduler(job.optimizer, "error", job.trainer, patience=0, factor=0.5)
    job.evaluator.add_event_handler(Events.COMPLETED, scheduler)


@pytest.mark.parametrize(
    ("add_scheduler", "rates"),
    [
        (piecewise, [4, 3, 2, 1, 1, 1]),
        (of_torch, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (on_plateau, [1, 1, 1, 1, 0.5, 0.5]),
    ],
)
def test_schedulers(ranks, tmp_path, add_scheduler, rates):
    def run():
        job = Job(tmp_path)
        add_scheduler(job)
        return job.run()

    assert ranks.run(run) == [-sum(rates)] * ranks.size
    assert scalars(tmp_path)["train/lr"] == list(enumerate(rates, start=1))


def test_ema_and_a_state_scheduler(ranks, tmp_path):
    def run():
        job = Job(tmp_path)
        ema = EMAHandler(job.model, momentum=0.5)
        ema.attach(job.trainer)
        ramp = PiecewiseLinearStateScheduler([(0, 0.0), (4, 8.0)], "ramp", create_new=True)
        ramp.attach(job.trainer, Events.EPOCH_COMPLETED)
        job.run()
        return ema.ema_model.weight.item(), job.trainer.state.ramp

    average = sum(-step * 0.5 ** (7 - step) for step in range(1, 7))
    assert ranks.run(run) == [(average, 6.0)] * ranks.size


def test_timers_and_profilers(ranks, tmp_path):
    def run():
        job = Job(tmp_path)
        timer = Timer().attach(job.trainer, step=Events.ITERATION_COMPLETED)
        basic, by_handler = BasicTimeProfiler(), HandlersTimeProfiler()
        # Otherwise a handler of ours is recorded only when it happens to be slow.
        by_handler.EVENT_FILTER_THESHOLD_TIME = 0
        basic.attach(job.trainer)
        by_handler.attach(job.trainer)
        weight = job.run()
        timed = [row[0] for row in by_handler.get_results()]
        return weight, timer.step_count, int((basic.processing_times > 0).sum()), timed

    for weight, timer_steps, profiled_steps, timed in ranks.run(run):
        assert (weight, timer_steps, profiled_steps) == (-6, 6, 6)
        assert {"Validation", "TerminateOnNan", "EngineReport.at_event"} <= set(timed)
    assert [step for step, _ in scalars(tmp_path)["train/loss"]] == [1, 2, 3, 4, 5, 6]
