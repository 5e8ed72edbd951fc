"""What ranks must agree on is copied from rank 0, or checked."""

import pytest
import torch
from ignite.engine import Engine
from torch import nn

from instep.distributed import local, parallelize, world
from instep.handlers import evaluate

from helpers import error_of, on_device
from lines import Lines, line, mean_input, sgd, step, weights_of

pytestmark = [pytest.mark.ranks(min_size=2), pytest.mark.filterwarnings("error::UserWarning")]


def step_by_one(model, optimizer):
    step(lambda _: model(on_device([[1.0]])), optimizer)


@pytest.mark.parametrize("loader", [0, 1])
def test_the_optimizer_starts_from_rank_0s_rate_and_momentum(ranks, loader):
    def job():
        trained, bare = Lines(1), Lines(1)
        earlier, optimizer = sgd(trained, 0.5, momentum=0.5), sgd(bare, 0.25)
        trained(torch.tensor([[4.0]])).backward()
        earlier.step()
        if world().rank == loader:
            optimizer.load_state_dict(earlier.state_dict())
        model, optimizer = parallelize(bare, optimizer)
        has_state = any(optimizer.state.values())
        step_by_one(model, optimizer)
        return has_state, weights_of(bare)

    assert ranks.run(job) == [(True, [-0.5]) if loader == 0 else (False, [0.75])] * ranks.size


def test_adams_state_and_a_scheduler_that_is_built_already(ranks):
    def job():
        bare = Lines(1)
        optimizer = torch.optim.Adam(bare.parameters(), lr=0.25, betas=(0.5, 0.5 / (1 + world().rank)))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch))
        for _ in range(1 + world().rank):
            bare(torch.tensor([[1.0 + world().rank]])).backward()
            optimizer.step()
        model, optimizer = parallelize(bare, optimizer)
        step(model, optimizer)
        scheduler.step()
        state = {key: value.item() for key, value in optimizer.state[bare[0].weight].items()}
        return weights_of(bare), state, optimizer.param_groups[0]["lr"], optimizer.defaults["betas"]

    by_rank = ranks.run(job)
    assert by_rank == [by_rank[0]] * ranks.size
    assert (by_rank[0][1]["step"], *by_rank[0][2:]) == (2, 0.125, (0.5, 0.5))


def test_schedulers_that_started_from_other_rates_are_told(ranks):
    def job():
        bare = Lines(1)
        optimizer = sgd(bare, 1 + world().rank)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)
        return parallelize(bare, optimizer)[1].param_groups[0]["lr"]

    with pytest.warns(UserWarning, match="Build the scheduler after parallelize"):
        assert ranks.run(job) == [1] * ranks.size


def test_state_that_is_not_plain_data_stays(ranks):
    def job(everywhere):
        bare = Lines(1)
        optimizer, own = sgd(bare, 1 + world().rank), object()
        optimizer.param_groups[0]["transform"] = abs
        if everywhere or world().rank == 0:
            optimizer.state[bare[0].weight]["projector"] = own
        step(*parallelize(bare, optimizer))
        return weights_of(bare), optimizer.state[bare[0].weight].get("projector") is own

    assert ranks.run(job, True) == [([1 - mean_input(ranks)], True)] * ranks.size
    with pytest.warns(UserWarning, match="'projector' in the state of rank 0's optimizer is not plain data"):
        ranks.run(job, False)


@pytest.mark.ranks(backends=["threads", "gloo", "horovod"])
def test_sparse_state_stays_sparse(ranks):
    def job():
        bare = nn.Embedding(3, 2, sparse=True)
        optimizer = sgd(bare, momentum=0.5)
        bare(torch.tensor([world().rank % 3])).sum().backward()
        optimizer.step()
        momentum = parallelize(bare, optimizer)[1].state[bare.weight]["momentum_buffer"]
        return momentum.sparse_dim(), momentum.to_dense().tolist()

    assert ranks.run(job) == [(1, [[1, 1], [0, 0], [0, 0]])] * ranks.size


@pytest.mark.ranks(backends=["gloo", "nccl"])
def test_zero_keeps_each_ranks_share_of_the_state(ranks):
    def job():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        bare = Lines(*[0] * world().size).to(world().device)
        optimizer = ZeroRedundancyOptimizer(bare.parameters(), torch.optim.SGD, lr=1.0, momentum=0.5)
        step(lambda _: bare(on_device([[2.0]])), optimizer)
        step_by_one(*parallelize(bare, optimizer))
        return weights_of(bare), len(optimizer.optim.state)

    assert ranks.run(job) == [([-4] * ranks.size, 1)] * ranks.size


def test_state_that_is_shared_out_by_hand_stays(ranks):
    def job():
        bare = Lines(*[0] * world().size)
        optimizer = sgd(bare)
        optimizer.state[bare[world().rank].weight]["owner"] = world().rank
        return list(parallelize(bare, optimizer)[1].state.values())

    assert ranks.run(job) == [[{"owner": rank}] for rank in range(ranks.size)]


def test_state_of_which_each_rank_has_a_slice_stays(ranks):
    def job():
        bare = nn.Linear(7, 3, bias=False)
        optimizer = sgd(bare)
        optimizer.state[bare.weight]["slice"] = torch.arange(21).tensor_split(world().size)[world().rank]
        return parallelize(bare, optimizer)[1].state[bare.weight]["slice"].tolist()

    assert [index for own in ranks.run(job) for index in own] == list(range(21))


def test_optimizers_with_nothing_in_common_are_told(ranks):
    def job():
        bare = Lines(*[0] * world().size)
        parallelize(bare, sgd(bare[world().rank]))

    with pytest.warns(UserWarning, match="takes it to be sharded"):
        ranks.run(job)


def in_groups(model, *groups):
    return torch.optim.SGD([{"params": [model[index].weight for index in each]} for each in groups])


def test_a_group_may_have_another_order_on_each_rank(ranks):
    """As one from ``set(model.parameters()) - set(head.parameters())`` has."""

    def job():
        bare = Lines(0, 0)
        named = list(bare.named_parameters())[:: -1 if world().rank else 1]
        optimizer = torch.optim.SGD(named, lr=1.0, momentum=0.5)
        if world().rank == 0:
            for part, momentum in zip(bare, (2.0, 4.0), strict=True):
                optimizer.state[part.weight]["momentum_buffer"] = torch.full((1, 1), momentum)
        step_by_one(*parallelize(bare, optimizer))
        return weights_of(bare), optimizer.param_groups[0]["param_names"] == [name for name, _ in named]

    assert ranks.run(job) == [([-2, -3], True)] * ranks.size


DIFFERENCES = {
    "parameter 1": lambda model: model[1].requires_grad_(False) and {},
    "parameter 0": lambda model: model[0].bfloat16() and {},
    "buffer 0": lambda model: model.register_buffer("seen", torch.zeros(2)) or {},
    "the optimizer's class": lambda model: {"optimizer": torch.optim.Adam(model.parameters())},
    "the sizes of the optimizer's groups": lambda model: {"optimizer": in_groups(model, [0], [1])},
    "member 1 of the optimizer's group 0": lambda model: {
        "optimizer": in_groups([model[0], line(0)], [0, 1])
    },
    "reproducible": lambda model: {"reproducible": True},
    "find_unused_parameters": lambda model: {"find_unused_parameters": True},
    "the seed": lambda model: {"seed": 0},
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_is_an_error_on_all_ranks(ranks, name):
    def job():
        bare = Lines(0, 0)
        arguments = {"optimizer": sgd(bare)} | (DIFFERENCES[name](bare) if world().rank == 1 else {})
        return error_of(lambda: parallelize(bare, **arguments))

    for error in ranks.run(job):
        assert error.startswith(f"MismatchError: The ranks disagree about {name}, in parallelize:")
        assert error.endswith("on every rank.")


@pytest.mark.ranks(backends=["threads", "horovod", "xla"])
def test_the_gradients_of_two_models_are_not_mixed(ranks):
    def job():
        pairs = [parallelize(bare, sgd(bare), reproducible=True) for bare in (Lines(0), Lines(0))]
        return error_of(step, *pairs[world().rank == 1])

    assert all(error.count("gradient averaging for model") == 2 for error in ranks.run(job))


def test_what_the_model_leaves_to_each_rank_stays_its_own(ranks):
    def job():
        bare = Lines(0, world().rank)
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(bare, ["1.weight"])
        model, optimizer = parallelize(bare, sgd(bare))
        step_by_one(model, optimizer)
        evaluate(Engine(lambda engine, batch: model), [0])
        return weights_of(bare)

    assert ranks.run(job) == [[-1, rank - 1] for rank in range(ranks.size)]


def test_evaluate_tells_of_weights_that_have_come_apart(ranks):
    def job(rate_of_rank_1):
        bare, own = Lines(0), Lines(world().rank)
        model, optimizer = parallelize(bare, sgd(bare))
        parallelize(own, sgd(own), group=local())
        if world().rank == 1:
            optimizer.param_groups[0]["lr"] = rate_of_rank_1
        step(model, optimizer)
        evaluate(Engine(lambda engine, batch: (model, own)), [0])

    ranks.run(job, 1.0)
    assert ranks.warnings == [[]] * ranks.size
    with pytest.warns(UserWarning, match="weights of model on rank 1 differ from rank 0's"):
        ranks.run(job, 0.5)
