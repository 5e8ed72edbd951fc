"""A whole training job: validation, early stopping, checkpoints, resume, TensorBoard, a log and a bar.

    instep run --backend gloo -n 2 examples/train.py digits runs/digits

It runs unchanged on any backend. Stop it at any time: the same command goes on from where it was.
"""

import signal
import sys
from types import SimpleNamespace

import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from tasks import TASKS

from instep.distributed import eval_loader, launch, parallelize, train_loader
from instep.handlers import (
    Checkpoint,
    EarlyStopping,
    Preemption,
    ProgressBar,
    TensorBoard,
    TerminateOnNan,
    TextLog,
    Validation,
)


def build(name, folder):
    torch.manual_seed(0)
    task = TASKS[name]()
    optimizer = torch.optim.Adam(task.model.parameters(), lr=0.003)
    model, optimizer = parallelize(task.model, optimizer, reproducible=True)
    trainer = create_supervised_trainer(model, optimizer, task.loss)
    evaluator = create_supervised_evaluator(model, task.metrics)

    stopper = EarlyStopping(patience=3, score_function="loss", mode="min")
    best = Checkpoint({"model": model}, folder, "best", score_name="loss", mode="min", n_saved=2)
    for handler in stopper, best, TensorBoard(folder, tag="validation"):
        handler.attach(evaluator)

    state = {"trainer": trainer, "model": model, "optimizer": optimizer, "stopper": stopper}
    latest = Checkpoint(state, folder, "latest", n_saved=2, resume=True)
    for handler in (
        Validation(evaluator, eval_loader(task.validation, batch_size=50)),
        latest,
        Preemption(latest, signals=(signal.SIGTERM, signal.SIGINT)),
        TerminateOnNan(),
        TensorBoard(folder, tag="training"),
        TextLog(),
        ProgressBar(desc=name),
    ):
        handler.attach(trainer)

    loader = train_loader(task.training, batch_size=48)
    parts = {"evaluator": evaluator, "loader": loader, "best": best, "latest": latest}
    return SimpleNamespace(trainer=trainer, model=model, optimizer=optimizer, **parts)


def train(name, folder, max_epochs=60):
    """Returns the last epoch, the handler that stopped the run, and the file with the best weights."""
    job = build(name, folder)
    state = job.trainer.run(job.loader, max_epochs=max_epochs)
    return state.epoch, state.stop_reason and state.stop_reason.handler, str(job.best.last_checkpoint)


if __name__ == "__main__":
    launch(train, *sys.argv[1:3], *map(int, sys.argv[3:]))
