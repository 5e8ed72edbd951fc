"""Jobs that are built from random parts, and stopped at random steps, end with the undisturbed weights."""

import random
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn

from instep.distributed import parallelize, train_loader, world
from instep.handlers import Checkpoint

from checkpoints import preempt
from data_sources import SHARDS, SOURCES
from helpers import forked

STEPS = 11
KINDS = [*SOURCES, *SHARDS]


@dataclass(frozen=True)
class Job:
    source: str
    workers: int
    accumulation: int
    uses_no_sync: bool
    scheduler: str | None
    dropout: float
    unfreezing: str | None
    unfreezes_at: int
    stops: tuple[tuple[str, int], ...]


def random_job(seed, backend, size):
    draw = random.Random(f"{seed} {backend} {size}")
    steps = sorted(draw.sample(range(1, STEPS), 2))
    return Job(
        source=KINDS[seed % len(KINDS)],
        workers=draw.choice([0, 0, 1, 2]) if backend == "gloo" else 0,
        accumulation=draw.choice([1, 2, 3, 4]),
        uses_no_sync=draw.random() < 0.5,
        scheduler=draw.choice([None, "each update", "each epoch"]),
        # On CPUs, ranks that are threads share one generator.
        dropout=0.0 if backend == "threads" else draw.choice([0.0, 0.3]),
        unfreezing=draw.choice([None, "requires_grad", "add_param_group"]),
        unfreezes_at=draw.randrange(1, STEPS),
        stops=tuple((draw.choice(["preemption", "crash"]), step) for step in steps),
    )


def noisy(samples):
    inputs = torch.as_tensor(samples).float().reshape(-1, 1) % 7
    return inputs + torch.rand_like(inputs) if torch.utils.data.get_worker_info() else inputs


def loader_for(job):
    options, (rank, size) = forked(job.workers, collate_fn=noisy), (world().rank, world().size)
    if job.source in SHARDS:
        return train_loader(SHARDS[job.source](100 * rank, 103 * rank + 9), 2 * size, sharded=True, **options)
    data, order = SOURCES[job.source](23)
    return train_loader(data, 5, **order, **options)


def train(job, folder, stop=None):
    layers = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Dropout(job.dropout), nn.Linear(4, 1))
    for each in layers.parameters():
        each.data = torch.linspace(-0.3, 0.4, each.numel()).reshape(each.shape)
    layers[0].requires_grad_(job.unfreezing is None)
    trained = layers[3] if job.unfreezing == "add_param_group" else layers
    optimizer = torch.optim.Adam(trained.parameters(), lr=0.05)
    model, optimizer = parallelize(layers, optimizer, reproducible=True, seed=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(engine, batch):
        if stop == ("crash", engine.state.iteration - 1):
            raise InterruptedError
        updates = engine.state.iteration % job.accumulation == 0
        with model.no_sync() if job.uses_no_sync and not updates else nullcontext():
            (model(batch) - batch.sin()).square().mean().backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()
            if job.scheduler == "each update":
                scheduler.step()

    def unfreeze():
        layers[0].requires_grad_(True)
        if job.unfreezing == "add_param_group":
            optimizer.add_param_group({"params": layers[0].parameters(), "lr": 0.01})

    trainer = Engine(step)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=job.unfreezes_at), unfreeze)
    if job.scheduler == "each epoch":
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    objects = {"trainer": trainer, "model": model, "optimizer": optimizer, "scheduler": scheduler}
    Checkpoint(objects, folder, resume=True).attach(trainer, event=Events.ITERATION_COMPLETED(every=3))
    if stop is not None and stop[0] == "preemption":
        preempt(trainer, Events.ITERATION_COMPLETED(once=stop[1]))
    with suppress(InterruptedError):
        trainer.run(loader_for(job), max_iters=STEPS)
    return trainer.state.iteration, [each.tolist() for each in layers.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_a_random_job_ends_with_the_undisturbed_weights(ranks, tmp_path, seed):
    job = random_job(seed, ranks.backend, ranks.size)
    undisturbed = ranks.run(train, job, tmp_path / "undisturbed")
    assert undisturbed == [(STEPS, undisturbed[0][1])] * ranks.size, job
    for kind, step in job.stops:
        assert ranks.run(train, job, tmp_path / "stopped", (kind, step))[0][0] == step + (kind == "crash")
    assert ranks.run(train, job, tmp_path / "stopped") == undisturbed, job
    assert not [text for caught in ranks.warnings for text in caught if "resume" in text], job
