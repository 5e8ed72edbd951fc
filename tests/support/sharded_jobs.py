"""A training job whose model may be sharded, and ways to look at its whole state."""

from types import SimpleNamespace

import torch
from ignite.engine import Engine, Events
from torch.distributed.tensor import DTensor

from instep.common.nested import leaves
from instep.distributed import train_loader
from instep.handlers import Checkpoint

from checkpoints import preempt
from meshes import nested, network, samples


def unsharded(model):
    return model


def training(folder, shard=nested, optimizer=torch.optim.Adam, accumulation=1, group=None, **options):
    """It has 3 steps in an epoch, and saves after every second one."""
    job = SimpleNamespace(model=shard(network()), seen=[])
    job.optimizer = optimizer(job.model.parameters(), lr=0.125)

    def step(engine, batch):
        x, y = batch
        job.seen.append(x.tolist())
        (job.model(x) - y).square().mean().backward()
        if engine.state.iteration % accumulation == 0:
            job.optimizer.step()
            job.optimizer.zero_grad()

    job.trainer, job.loader = Engine(step), train_loader(samples(18), batch_size=6, group=group)
    job.objects = {"model": job.model, "optimizer": job.optimizer}
    job.checkpoint = Checkpoint({"trainer": job.trainer, **job.objects}, folder, resume=True, **options)
    job.checkpoint.attach(job.trainer, event=Events.ITERATION_COMPLETED(every=2))
    return job


def run(job, stop_at=None, epochs=2):
    """Returns its whole state at the end."""
    if stop_at:
        preempt(job.trainer, Events.ITERATION_COMPLETED(once=stop_at))
    job.trainer.run(job.loader, max_epochs=epochs)
    return whole_state(job.objects)


def state_on_resuming(job):
    states = []
    job.trainer.add_event_handler(Checkpoint.RESUMED, lambda: states.append(whole_state(job.objects)))
    run(job)
    return states[0]


def whole_state(objects):
    """All ranks call it."""
    return whole({name: each.state_dict() for name, each in objects.items()})


def whole(states):
    tensors = {keys: each for keys, each in leaves(states) if isinstance(each, torch.Tensor)}
    return {
        ".".join(map(str, keys)): (each.full_tensor() if isinstance(each, DTensor) else each).tolist()
        for keys, each in sorted(tensors.items(), key=lambda item: str(item[0]))
    }
