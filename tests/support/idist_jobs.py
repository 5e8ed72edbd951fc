"""What docs/from-ignite.md says of ignite.distributed and ignite.contrib.engines.common, on 2 Gloo ranks.

A script, since ignite remembers the ranks for the life of a process. Its arguments: a folder and a port.
"""

import sys
import warnings
from pathlib import Path

import ignite.distributed as idist
import ignite.metrics
import pytest
import torch
from ignite.contrib.engines import common
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from torch.utils.data import TensorDataset

import instep.handlers
import instep.metrics
from instep.distributed import eval_loader, launch, local, parallelize, train_loader, world
from instep.handlers import Checkpoint, Validation, evaluate
from instep.metrics import Accuracy

from manual import blocks

FIVE = TensorDataset(torch.tensor([0, 1, 1, 1, 1]), torch.ones(5).long())
POINTS = TensorDataset(torch.linspace(-1, 1, 16).view(8, 2), torch.arange(8) // 4)


def accuracy_on(loader, metric):
    evaluator = Engine(lambda engine, batch: batch)
    metric.attach(evaluator, "accuracy")
    return evaluate(evaluator, loader)["accuracy"]


def ranks_agree():
    group = world()
    idist.sync()
    if group.rank == 0:
        assert idist.get_nnodes() == 1, "which no longer communicates"
    assert (idist.get_rank(), idist.get_world_size()) == (group.rank, 2)
    assert (idist.get_local_rank(), idist.device()) == (group.local_rank, group.device)
    assert idist.backend() == group.backend
    assert idist.all_reduce(group.rank + 1) == group.all_reduce(group.rank + 1) == 3
    assert idist.broadcast(group.rank, src=1) == group.broadcast(group.rank, src=1) == 1
    idist.barrier()

    own = torch.tensor([group.rank + 1.0])
    assert idist.all_gather(own).tolist() == torch.cat(group.all_gather(own)).tolist() == [1, 2]
    group.all_reduce(own)
    assert own == group.rank + 1
    idist.all_reduce(own)
    assert own == 3

    @idist.one_rank_only()
    def alone():
        metric = Accuracy(group=local())
        metric.update(FIVE.tensors)
        return metric.compute()

    assert alone() == [0.8, None][group.rank]


def loaders_differ():
    assert accuracy_on(eval_loader(FIVE, 2), Accuracy()) == 0.8
    assert accuracy_on(eval_loader(FIVE, 2), ignite.metrics.Accuracy()) == 0.8
    with pytest.warns(UserWarning, match="eval_loader"):
        assert accuracy_on(idist.auto_dataloader(FIVE, batch_size=2, shuffle=False), Accuracy()) == 4 / 6


def ignites_training_loader_serves():
    loader, seen = idist.auto_dataloader(POINTS, batch_size=4), Accuracy()
    trainer = Engine(lambda engine, batch: batch)
    common.setup_common_training_handlers(trainer, loader.sampler, stop_on_nan=False, with_pbars=False)
    seen.attach(trainer, "accuracy")
    assert (trainer.run(loader, max_epochs=2).iteration, seen.num_samples) == (4, 8)


def weights_after(folder, wrap, stop_at=None):
    torch.manual_seed(0)
    bare = torch.nn.Linear(2, 2)
    model, optimizer = wrap(bare, torch.optim.Adam(bare.parameters()))
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    loader = train_loader(POINTS, 2)
    common.setup_common_training_handlers(trainer, loader.sampler, output_names=["loss"], with_pbars=False)
    Checkpoint({"trainer": trainer, "model": model, "optimizer": optimizer}, folder, resume=True).attach(
        trainer
    )
    if stop_at:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop_at), trainer.terminate)
    trainer.run(loader, max_epochs=3)
    return bare.weight.tolist()


def auto(model, optimizer):
    return idist.auto_model(model), idist.auto_optim(optimizer)


def training_resumes(folder):
    weights_after(folder / "stopped", auto, stop_at=6)
    assert weights_after(folder / "stopped", auto) == weights_after(folder / "whole", parallelize)


def frozen_job():
    model = torch.nn.Linear(2, 2)
    model, optimizer = parallelize(model, torch.optim.SGD(model.parameters(), lr=0))
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    Validation(evaluator, eval_loader(POINTS, 3)).attach(trainer)
    return model, optimizer, trainer, evaluator


def common_helpers_work(folder):
    model, optimizer, trainer, evaluator = frozen_job()
    common.save_best_model_by_val_score(folder / "best", evaluator, model, "accuracy", trainer=trainer)
    common.add_early_stopping_by_val_score(2, evaluator, trainer, "accuracy")
    if world().rank == 0:
        logger = common.setup_tb_logging(str(folder / "logs"), trainer, optimizer, evaluator)
    assert trainer.run(train_loader(POINTS, 4), max_epochs=9).epoch == 3
    if world().rank == 0:
        logger.close()
    world().barrier()
    assert len(list(folder.glob("best/best_model_*_val_accuracy=*.pt"))) == 3
    (events,) = folder.glob("logs/events.*")
    assert b"validation/accuracy" in events.read_bytes()


def their_replacements_work(folder):
    model, optimizer, trainer, evaluator = frozen_job()
    to_save = {"trainer": trainer, "model": model, "optimizer": optimizer}
    (code,) = blocks("docs/from-ignite.md", "py")
    exec(code, vars(instep.handlers) | vars(instep.metrics) | {"Events": Events} | locals())
    assert trainer.run(train_loader(POINTS, 4), max_epochs=9).epoch == 6
    assert trainer.state.stop_reason.handler == "EarlyStopping"
    assert list(folder.glob("best_model_*.pt")) and list(folder.glob("training_checkpoint_12.pt"))


def job(folder):
    warnings.simplefilter("error", UserWarning)
    ranks_agree()
    loaders_differ()
    ignites_training_loader_serves()
    training_resumes(folder)
    common_helpers_work(folder)
    their_replacements_work(folder / "replaced")


def under_ignite(local_rank, folder):
    job(folder)


if __name__ == "__main__":
    folder, port = Path(sys.argv[1]), int(sys.argv[2])
    launch(job, folder / "launch", backend="gloo", nprocs=2)
    address = {"master_addr": "127.0.0.1", "master_port": port}
    with idist.Parallel("gloo", nproc_per_node=2, start_method="fork", **address) as parallel:
        parallel.run(under_ignite, folder / "parallel")
