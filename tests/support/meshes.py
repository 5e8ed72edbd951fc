"""A small model whose arithmetic is exact, and the ways to spread it over ranks."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import TensorDataset

from instep.distributed import world
from instep.testing.ranks import Ranks


@pytest.fixture(name="square", params=[pytest.param(4, id="gloo4", marks=pytest.mark.gloo)])
def square_of_ranks(request, _instep_pool):
    """As ``ranks``, whose matrix has no row of four."""
    return Ranks("gloo", 4, _instep_pool, request.config.getoption("instep_ranks_timeout"), request.module)


def line_mesh():
    return init_device_mesh("cpu", (world().size,))


def square_mesh():
    """Ranks 0 and 1 are along "tp", and ranks 0 and 2 along "dp"."""
    return _square_mesh(torch.distributed.group.WORLD)


@cache
def _square_mesh(of_world):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def network():
    """Its weights are small whole numbers, so the order of additions cannot matter."""
    model, generator = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 4)), torch.Generator()
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = torch.randint(-3, 4, parameter.shape, generator=generator.manual_seed(seed)).float()
    return model


def samples(count):
    generator = torch.Generator().manual_seed(count)
    x, y = (torch.randint(-9, 10, (count, width), generator=generator).float() for width in (3, 4))
    return TensorDataset(x, y)


def nested(model, mesh=None, **options):
    """The root holds the last layer."""
    fully_shard(model[0], mesh=mesh or line_mesh(), **options)
    return fully_shard(model, mesh=mesh or line_mesh(), **options)


def root_only(model, **options):
    return fully_shard(model, mesh=line_mesh(), **options)


def layers_only(model):
    """The root holds nothing."""
    fully_shard(model[2], mesh=line_mesh())
    return nested(model)


def tensor_parallel(model, **output):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(**output)}
    return parallelize_module(model, square_mesh()["tp"], plan)
