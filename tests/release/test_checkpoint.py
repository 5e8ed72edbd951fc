"""A job that a release stopped in mid-epoch, on two Gloo ranks, resumes.

What is loaded, drawn or computed from the data alone is compared with ``==``. The model's own
arithmetic depends on the processor, so it is in float64 and compared to 1e-9.
"""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import TensorDataset

from instep.distributed import eval_loader, parallelize, train_loader, world
from instep.handlers import Checkpoint, EarlyStopping, Validation
from instep.metrics import MeanAbsoluteError, MeanSquaredError, RunningAverage

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/checkpoint.json"))
# An epoch has four steps. At the stop one score has failed to improve, and two more will.
STOP = 10
SCORES = [0.25, 0.5, 0.375, 0.3125, 0.125, 0.0625]


class Dropout(nn.Module):
    """torch's own draws its mask through MKL where there is one, and otherwise gets another."""

    def forward(self, x):
        return x * (torch.rand(x.shape, dtype=x.dtype) < 0.75) / 0.75 if self.training else x


def numbers_of(state):
    return {name: torch.as_tensor(value).flatten().tolist() for name, value in state.items()}


def job(folder, seed, stop=None):
    """Returns what this rank had before the step after STOP, saw from there on, and ended with."""
    for reseed in (torch.manual_seed, random.seed, np.random.seed):
        reseed(seed + world().rank)
    values = torch.from_numpy(np.random.RandomState(0).randint(-99, 100, (43, 4)) / 37)
    data = TensorDataset(torch.arange(43), values[:, :3], values[:, 3:])
    # A bias before BatchNorm has only rounding for a gradient, which Adam would magnify.
    bare = nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), Dropout(), nn.Linear(5, 1)).double()
    model, optimizer = parallelize(bare, torch.optim.Adam(bare.parameters(), lr=0.05))
    # DDP evens out the model's buffers. These stay each rank's own.
    probe = nn.BatchNorm1d(3, affine=False).double()
    seen = {"batches": [], "draws": [], "metrics": [], "losses": []}

    def train(engine, batch):
        ids, x, y = batch
        draws = [torch.rand((), dtype=torch.float64).item(), float(np.random.rand()), random.random()]
        if engine.state.iteration > STOP:
            seen["batches"].append(ids.tolist())
            seen["draws"].append(draws)
        probe(x)
        optimizer.zero_grad()
        (model.train()(x) - y).square().mean().backward()
        optimizer.step()
        if engine.state.iteration == stop:
            engine.terminate()
        return x[:, :1], y

    @torch.no_grad()
    def validate(engine, batch):
        return model.eval()(batch[1]), batch[2]

    trainer, evaluator = Engine(train), Engine(validate)
    MeanAbsoluteError().attach(trainer, "error")
    RunningAverage(MeanSquaredError(), alpha=0.75).attach(trainer, "running")
    MeanSquaredError().attach(evaluator, "loss")
    stopper = EarlyStopping(3, lambda engine: SCORES[trainer.state.epoch - 1], mode="min")
    stopper.attach(evaluator)
    Validation(evaluator, eval_loader(data, 10)).attach(trainer)
    to_save = {"trainer": trainer, "model": model, "optimizer": optimizer, "probe": probe}
    Checkpoint(to_save, folder, resume=True).attach(trainer)

    @trainer.on(Events.ITERATION_STARTED(once=STOP + 1))
    def note_the_start():
        seen["start"] = {
            "weights": numbers_of(dict(bare.named_parameters())),
            "optimizer": [numbers_of(each) for each in optimizer.state_dict()["state"].values()],
            "stopper": [stopper.best_score, stopper.counter],
            "metrics": [dict(trainer.state.metrics), dict(evaluator.state.metrics)],
        }
        seen["buffers"] = numbers_of(dict(bare.named_buffers()))
        seen["probe"] = numbers_of(probe.state_dict())

    @trainer.on(Events.EPOCH_COMPLETED)
    def note_the_epoch():
        if trainer.state.iteration > STOP:
            seen["metrics"].append(dict(trainer.state.metrics))
            seen["losses"].append(evaluator.state.metrics["loss"])

    state = trainer.run(train_loader(data, 10, seed=3), max_epochs=len(SCORES))
    seen["end"] = [state.epoch, state.iteration, stopper.best_score, stopper.counter]
    seen["final"] = numbers_of(bare.state_dict() | probe.state_dict())
    return seen


def global_batches(by_rank):
    steps = zip(*(each["batches"] for each in by_rank), strict=True)
    return [sorted(index for share in step for index in share) for step in steps]


@pytest.mark.ranks(backends=["gloo", "threads"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_job_resumes(release, ranks, tmp_path):
    """It is compared with the same job, which the release ran without a stop."""
    released = json.loads((release / "checkpoint.json").read_text(encoding="utf-8"))
    shutil.copy(release / f"checkpoint_{STOP}.pt", tmp_path)
    today = ranks.run(job, tmp_path, 100)

    assert ranks.warnings == [[]] * ranks.size
    assert global_batches(today) == global_batches(released)
    for own in today:
        for part in ("start", "metrics", "end"):
            assert own[part] == released[0][part], part
    assert (today[0]["buffers"], today[0]["probe"]) == (released[0]["buffers"], released[0]["probe"])
    if ranks.backend == "gloo":
        for own, old in zip(today, released, strict=False):
            assert own["draws"][0] == old["draws"][0]
    if (ranks.backend, ranks.size) == ("gloo", 2):
        for own, old in zip(today, released, strict=True):
            for part in ("batches", "draws", "probe"):
                assert own[part] == old[part], part
            assert own["losses"] == pytest.approx(old["losses"], rel=1e-9)
            assert own["final"] == {
                name: pytest.approx(each, rel=1e-9) for name, each in old["final"].items()
            }
