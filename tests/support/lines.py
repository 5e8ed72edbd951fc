"""Models of one weight, whose gradients can be worked out by hand."""

import torch
from torch import nn

from instep.distributed import world

from helpers import on_device


def line(weight):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, weight)
    return model


class Lines(nn.ModuleList):
    """The sum of several, so that each weight's gradient is the input. Those that are skipped go unused."""

    def __init__(self, *weights):
        super().__init__(map(line, weights))

    def forward(self, x, skip=()):
        return sum(part(x) for index, part in enumerate(self) if index not in skip).sum()


def own_input():
    """Differs by rank. Multiples of the world size have a mean that no backend rounds."""
    return on_device([[2.0 * world().size * world().rank + world().size]])


def mean_input(ranks):
    return ranks.size**2


def weights_of(model):
    return [parameter.item() for parameter in model.parameters()]


def gradients_of(model):
    return [None if each.grad is None else each.grad.item() for each in model.parameters()]


def sgd(model, lr=1.0, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def step(model, optimizer, **options):
    optimizer.zero_grad()
    model(own_input(), **options).backward()
    optimizer.step()
