"""A whole job, stopped and resumed, against the same job left alone."""

import random

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import TensorDataset

from instep.distributed import eval_loader, parallelize, train_loader, world
from instep.distributed.discovery import channel_of
from instep.handlers import Checkpoint, EarlyStopping, Validation
from instep.metrics import Accuracy, Loss

from checkpoints import names_in, preempt


def seeded_model(generator):
    # Threads on the CPU have no generator of their own to draw masks from.
    dropout = 0.0 if world().backend == "threads" else 0.3
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(dropout), nn.Linear(6, 2))
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator)
    return model


def job(folder, seed, interrupt=None):
    """A whole training job. Returns this rank's weights and buffers, and what each epoch came to."""
    is_alone = not channel_of(None).backend.shares_process
    for reseed in (torch.manual_seed, random.seed, np.random.seed):
        reseed(seed + world().rank * is_alone)
    world().barrier()
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(45, 4, generator=generator), torch.arange(45) % 2)
    model = seeded_model(generator)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    model, optimizer = parallelize(model, optimizer, reproducible=world().size > 2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(engine, batch):
        model.train()
        optimizer.zero_grad()
        noise = (random.random() + np.random.rand()) / 10 if is_alone else 0
        logits = model(batch[0] + noise)
        nn.functional.cross_entropy(logits, batch[1]).backward()
        optimizer.step()
        return logits.detach(), batch[1]

    @torch.no_grad()
    def validate(engine, batch):
        return model.eval()(batch[0]), batch[1]

    trainer, evaluator, history = Engine(train), Engine(validate), {}
    to_save = {"trainer": trainer, "model": model, "optimizer": optimizer, "scheduler": scheduler}
    # The handlers that save come first on purpose.
    trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint(to_save, folder, resume=True))
    Checkpoint({"model": model}, folder, "best", "loss", n_saved=2, mode="min").attach(evaluator)
    EarlyStopping(5, "loss", mode="min").attach(evaluator)
    Loss(nn.functional.cross_entropy).attach(evaluator, "loss")
    Accuracy().attach(trainer, "accuracy")
    Validation(evaluator, eval_loader(data, 15)).attach(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())

    @trainer.on(Events.EPOCH_COMPLETED)
    def record():
        scores = trainer.state.metrics["accuracy"], evaluator.state.metrics["loss"]
        history[trainer.state.epoch] = *scores, trainer.state.output[0].tolist()

    if interrupt:
        preempt(trainer, Events.ITERATION_COMPLETED(once=interrupt))
    trainer.run(train_loader(data, 15), max_epochs=3)
    return [value.tolist() for value in model.state_dict().values()], history


def test_a_job_stopped_twice_ends_with_the_same_bits(ranks, tmp_path):
    """It is stopped once in mid-epoch, and once on an epoch's last step."""

    def both():
        whole = job(tmp_path / "whole", seed=0)
        histories = [job(tmp_path / "parts", 0, interrupt=2)[1], job(tmp_path / "parts", 1, interrupt=6)[1]]
        weights, last = job(tmp_path / "parts", seed=2)
        return (
            whole,
            (weights, histories[0] | histories[1] | last),
            [list(each) for each in (*histories, last)],
        )

    for whole, parts, epochs in ranks.run(both):
        assert parts == whole
        assert epochs == [[], [1], [2, 3]]
    names = [names_in(tmp_path / run) for run in ("whole", "parts")]
    assert names[0] == names[1]
    assert [name.split("=")[0] for name in names[0]] == [*["best_model_loss"] * 2, "checkpoint_9.pt"]


@pytest.mark.ranks(min_size=2)
def test_each_rank_gets_its_own_buffers_back(ranks, tmp_path):
    def run(start):
        trainer, model = Engine(lambda engine, batch: None), nn.BatchNorm1d(1).to(world().device)
        model.running_mean.fill_(start + world().rank)
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(trainer)
        trainer.run([0])
        return model.running_mean.item()

    assert ranks.run(lambda: [run(10), run(20)]) == [[10 + rank] * 2 for rank in range(ranks.size)]
