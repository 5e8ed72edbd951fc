import pytest
import torch
from ignite.engine import Engine
from torch import nn

from instep.distributed import parallelize, world
from instep.handlers import Checkpoint

from helpers import on_device
from lines import line, sgd

# XLA has no sparse tensors.
pytestmark = [
    pytest.mark.ranks(backends=["threads", "gloo", "nccl", "horovod"]),
    pytest.mark.filterwarnings("error::UserWarning"),
    # torch.load says this of any sparse tensor, from torch 2.14.
    pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants"),
]


def table(rows):
    return nn.Embedding.from_pretrained(torch.ones(rows, 1), freeze=False, sparse=True)


def own_rows():
    """Row 0 on every rank, and a row of its own twice. No rank has the last."""
    return on_device([0, 1 + world().rank, 1 + world().rank])


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("with_dense", [False, True])
def test_they_are_averaged_and_stay_sparse(ranks, reproducible, with_dense):
    def job():
        bare = nn.Sequential(table(world().size + 2), line(1) if with_dense else nn.Identity())
        optimizer = torch.optim.SparseAdam(bare[0].parameters())
        model, optimizer = parallelize(bare, optimizer, reproducible=reproducible)
        with model.no_sync():
            (model(own_rows()).sum() * world().size).backward()
        (model(own_rows()).sum() * world().size).backward()
        optimizer.step()
        return bare[0].weight.grad.to_dense().flatten().tolist(), bare[0].weight.flatten().tolist()

    gradients, weights = zip(*ranks.run(job), strict=True)
    assert gradients == ([2 * ranks.size, *[4] * ranks.size, 0],) * ranks.size
    assert weights == (weights[0],) * ranks.size


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_table_that_some_or_all_ranks_skip(ranks, reproducible):
    class Tables(nn.ModuleList):
        def forward(self, rows):
            used = self[1](rows).sum() if world().rank == 0 else 0
            return (self[0](rows.float()[:, None]).sum() + used) * world().size

    def job():
        bare = Tables([line(1), table(3), table(3)])
        model, _ = parallelize(bare, sgd(bare), reproducible=reproducible, find_unused_parameters=True)
        model(on_device([1, 1])).backward()
        return bare[1].weight.grad.is_sparse, bare[1].weight.grad.to_dense().tolist(), bare[2].weight.grad

    assert ranks.run(job) == [(True, [[0], [2], [0]], None)] * ranks.size


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_table_outside_the_model_and_one_that_is_unfrozen(ranks, reproducible):
    def job():
        rows = world().size + 2
        bare = nn.Sequential(table(rows).requires_grad_(False), line(1))
        outside = table(rows).to(world().device)
        model, optimizer = parallelize(bare, sgd(nn.ModuleList([bare, outside])), reproducible=reproducible)
        bare.requires_grad_(True)
        ((model(own_rows()) + outside(own_rows())).sum() * world().size).backward()
        optimizer.step()
        return [each.weight.flatten().tolist() for each in (bare[0], outside)]

    assert ranks.run(job) == [[[1 - ranks.size, *[-1] * ranks.size, 1]] * 2] * ranks.size


@pytest.mark.ranks(min_size=3)
def test_they_are_summed_in_rank_order(ranks):
    def job():
        bare = table(64)
        model, _ = parallelize(bare, sgd(bare), reproducible=True)
        scale = [1e8, 1.0, -1e8, *[0.0] * world().size][world().rank]
        (model(on_device(range(64))).sum() * scale).backward()
        return set(bare.weight.grad.to_dense().flatten().tolist())

    assert ranks.run(job) == [{0}] * ranks.size


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam])
def test_a_model_that_looks_rows_up_by_itself(ranks, reproducible, kind):
    class Lookup(nn.Module):
        def forward(self, rows):
            return nn.functional.embedding(rows, self.weight, sparse=True)

    def job():
        bare = Lookup()
        bare.weight = nn.Parameter(torch.ones(world().size + 2, 1))
        model, optimizer = parallelize(bare, kind(bare.parameters()), reproducible=reproducible)
        (model(own_rows()).sum() * world().size).backward()
        optimizer.step()
        return bare.weight.grad.to_dense().flatten().tolist()

    assert ranks.run(job) == [[ranks.size, *[2] * ranks.size, 0]] * ranks.size


@pytest.mark.ranks(backends=["gloo", "threads", "horovod"])
def test_a_model_with_a_sparse_buffer_trains_and_resumes(ranks, tmp_path):
    def job(epochs):
        bare = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(bare.weight)
        bare.register_buffer("graph", torch.tensor([[0.0, 1 + world().rank]]).to_sparse())
        model, optimizer = parallelize(bare, torch.optim.SGD(bare.parameters(), lr=1))

        def step(engine, batch):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()

        trainer = Engine(step)
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(trainer)
        trainer.run([0], max_epochs=epochs)
        return bare.weight.item(), bare.graph.to_dense().tolist()

    assert [ranks.run(job, 1), ranks.run(job, 3)] == [[(w, [[0, 1]])] * ranks.size for w in (-1, -3)]
