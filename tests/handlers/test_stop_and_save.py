"""The stopping handlers beside a real Checkpoint."""

import math
import os
import signal
import time

import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import parallelize, world
from instep.handlers import Checkpoint, Preemption, TerminateOnNan

from helpers import mine, on_device


def saved_files(folder):
    return {path.name: torch.load(path, weights_only=True) for path in folder.iterdir()}


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.filterwarnings("ignore:Checkpoint does not save")
def test_a_nan_on_one_rank_leaves_the_last_good_weights(ranks, tmp_path, order):
    def job():
        network = torch.nn.Linear(1, 1)
        model, optimizer = parallelize(network, torch.optim.SGD(network.parameters(), lr=0.1))

        def step(engine, value):
            optimizer.zero_grad()
            loss = model(on_device([[value]])).sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        trainer = Engine(step)
        checkpoint = Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True)
        attachments = [
            lambda: checkpoint.attach(trainer, event=Events.ITERATION_COMPLETED),
            lambda: TerminateOnNan().attach(trainer),
        ]
        for attach in order(attachments):
            attach()
        state = trainer.run(mine([[1.0, 0.9, 0.8], [1.0, math.nan, 0.8]], [1.0, 1.0, 1.0]))
        return state.iteration, state.stop_reason.ranks

    assert ranks.run(job) == [(2, (1,))] * ranks.size
    ((name, content),) = saved_files(tmp_path).items()
    assert name == "checkpoint_1.pt"
    assert all(weights.isfinite().all() for weights in content["model"].values())


@pytest.mark.parametrize("resume", [False, True])
def test_a_signal_to_one_rank_leaves_one_checkpoint(ranks, tmp_path, resume):
    def job():
        def notify():
            if world().rank == world().size - 1:
                os.kill(os.getpid(), signal.SIGTERM)

        trainer = Engine(lambda engine, batch: time.sleep(0.001))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=5), notify)
        checkpoint = Checkpoint({"trainer": trainer}, tmp_path, n_saved=None, resume=resume)
        Preemption(checkpoint).attach(trainer)
        return trainer.run(range(10_000)).iteration, checkpoint.last_checkpoint

    results = ranks.run(job)
    step, path = results[0]
    assert results == [(step, path)] * ranks.size
    assert 5 <= step < 10_000
    assert {name: content["iteration"] for name, content in saved_files(tmp_path).items()} == {
        path.name: step
    }
