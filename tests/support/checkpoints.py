"""What the tests of Checkpoint share."""

import torch
from ignite.engine import Engine
from torch import nn

from instep.distributed import world
from instep.handlers import StopReason
from instep.handlers.engine.run import Run


def counting_job():
    """A trainer, and a model whose one weight counts the steps. ``trainer.seen`` lists the batches."""
    model = nn.Module()
    model.steps = nn.Parameter(torch.zeros((), device=world().device), requires_grad=False)

    def step(engine, batch):
        model.steps.add_(1)
        engine.seen.append(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
        return batch

    trainer = Engine(step)
    trainer.seen = []
    return trainer, model


def preempt(trainer, event, handler="Preemption"):
    trainer.add_event_handler(
        event, lambda: Run.of(trainer).stop(StopReason(handler, "it is time"), world().rank)
    )


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def steps_in(path):
    state = torch.load(path, weights_only=True)
    return state.get("model", state)["steps"].item()


def seeded(model):
    """With the same weights each time, also where threads share torch's generator."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator)
    return model


def weights_of(model):
    return [parameter.tolist() for parameter in model.parameters()]
