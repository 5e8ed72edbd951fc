"""Parameters that are frozen, unfrozen or added after parallelize, and those outside the model."""

import gc
import weakref

import pytest
import torch
from torch import nn

from instep.distributed import parallelize, world

from helpers import error_of, exchanges_so_far, on_device
from lines import Lines, line, mean_input, own_input, sgd, step, weights_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

each_way = pytest.mark.parametrize(
    "options", [{}, {"reproducible": True}, {"find_unused_parameters": True}], ids=lambda each: "".join(each)
)


@each_way
def test_layers_are_unfrozen_and_frozen(ranks, options):
    def job():
        bare = Lines(0, 0)
        bare[0].requires_grad_(False)
        model, optimizer = parallelize(bare, sgd(bare), **options)
        weights = []
        for trains in [(False, True), (True, True), (True, False), (False, True)]:
            for part, flag in zip(bare, trains, strict=True):
                part.requires_grad_(flag)
            for _ in range(2):
                step(model, optimizer)
            weights.append(weights_of(bare))
        return weights

    moved = -2 * mean_input(ranks)
    expected = [[0, moved], [moved, 2 * moved], [2 * moved, 2 * moved], [2 * moved, 3 * moved]]
    assert ranks.run(job) == [expected] * ranks.size


# With find_unused_parameters, DDP refuses a gradient that only the first of two forward passes gives.
@pytest.mark.parametrize(
    ("between", "options"),
    [("two forward passes", {}), ("two batches", {}), ("two batches", {"find_unused_parameters": True})],
)
def test_a_layer_is_frozen_within_a_step(ranks, options, between):
    def job():
        bare = Lines(0, 0)
        model, optimizer = parallelize(bare, sgd(bare), **options)
        if between == "two forward passes":
            first = model(own_input())
            bare[0].requires_grad_(False)
            second = model(own_input())
            bare[0].requires_grad_(True)
            (first + second).backward()
        else:
            with model.no_sync():
                model(own_input()).backward()
            bare[0].requires_grad_(False)
            model(own_input()).backward()
        optimizer.step()
        return weights_of(bare)

    assert ranks.run(job) == [[-mean_input(ranks), -2 * mean_input(ranks)]] * ranks.size


@each_way
def test_a_model_that_starts_all_frozen(ranks, options):
    def job():
        bare = Lines(1 + world().rank).requires_grad_(False)
        model, optimizer = parallelize(bare, sgd(bare, 0.25), **options)
        assert not bare[0].weight.requires_grad
        bare.requires_grad_(True)
        step(model, optimizer)
        return weights_of(bare)

    assert ranks.run(job) == [[1 - mean_input(ranks) / 4]] * ranks.size


@pytest.mark.ranks(min_size=3)
def test_an_unfrozen_layer_is_summed_in_rank_order(ranks):
    inputs = [1e8, 1.0, -1e8] + [0.0] * (ranks.size - 3)

    def job():
        bare = nn.Sequential(nn.Linear(1, 64, bias=False).requires_grad_(False), nn.PReLU(init=1.0))
        model, _ = parallelize(bare, sgd(bare), reproducible=True)
        bare.requires_grad_(True)
        model(on_device([[inputs[world().rank]]])).sum().backward()
        return set(bare[0].weight.grad.flatten().tolist())

    assert ranks.run(job) == [{0}] * ranks.size


@each_way
def test_a_group_is_added_to_the_optimizer(ranks, options):
    def job():
        bare = Lines(0, 0)
        bare[1].requires_grad_(False)
        model, optimizer = parallelize(bare, sgd(bare[0]), **options)
        step(model, optimizer)
        optimizer.add_param_group({"params": bare[1].requires_grad_(True).parameters(), "lr": 0.5})
        bare.append(line(8 + world().rank).to(world().device))
        optimizer.add_param_group({"params": bare[2].parameters()})
        start = bare[2].weight.item()
        step(model, optimizer)
        return start, weights_of(bare)

    mean = mean_input(ranks)
    assert ranks.run(job) == [(8, [-2 * mean, -mean / 2, 8 - mean])] * ranks.size


def test_a_new_layer_with_an_optimizer_of_its_own(ranks):
    def job():
        bare = Lines(0)
        model, _ = parallelize(bare, sgd(bare))
        bare.append(line(8 + world().rank).to(world().device))
        for _ in range(2):
            step(model, sgd(bare))
        return weights_of(bare)

    mean = mean_input(ranks)
    assert ranks.run(job) == [[-2 * mean, 8 - 2 * mean]] * ranks.size


@each_way
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_weights_of_a_loss(ranks, options, when):
    def job():
        bare, loss = Lines(0), Lines(8, 8).to(world().device)
        optimizer = sgd(bare)
        if when == "before":
            optimizer.add_param_group({"params": loss.parameters()})
        model, optimizer = parallelize(bare, optimizer, **options)
        if when == "after":
            optimizer.add_param_group({"params": loss.parameters()})
        (model(own_input()) + loss(own_input(), skip=[1] if world().rank else [])).backward()
        optimizer.step()
        return weights_of(bare) + weights_of(loss)

    mean = mean_input(ranks)
    assert ranks.run(job) == [[-mean, 8 - mean, 7]] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("when", ["before", "after"])
def test_weights_outside_the_model_that_differ_by_rank_stay_each_ranks_own(ranks, when):
    def job():
        bare, own = Lines(0), Lines(8 * world().rank).to(world().device)
        optimizer = sgd(bare)
        if when == "before":
            optimizer.add_param_group({"params": own.parameters()})
        model, optimizer = parallelize(bare, optimizer)
        if when == "after":
            optimizer.add_param_group({"params": own.parameters()})
        (model(own_input()) + own(own_input())).backward()
        optimizer.step()
        return weights_of(bare), weights_of(own)[0] + own_input().item()

    with pytest.warns(UserWarning, match="leaves them to each rank.*put them in the model"):
        assert ranks.run(job) == [([-mean_input(ranks)], 8 * rank) for rank in range(ranks.size)]
    assert [len(caught) for caught in ranks.warnings] == [1] * ranks.size


def test_a_head_outside_a_model_that_runs_without_gradients(ranks):
    def job():
        bare, head = Lines(1), Lines(0).to(world().device)
        model, optimizer = parallelize(bare.requires_grad_(False), sgd(head))
        for _ in range(2):
            with torch.no_grad():
                features = model(own_input())
            step(lambda _, features=features: head(features.view(1, 1)), optimizer)
        return weights_of(head)

    assert ranks.run(job) == [[-2 * mean_input(ranks)]] * ranks.size


def test_two_models_share_an_optimizer(ranks):
    def job():
        both = nn.ModuleList([Lines(world().rank), Lines(world().rank)])
        first, optimizer = parallelize(both[0], sgd(both))
        second, optimizer = parallelize(both[1], optimizer)
        for _ in range(2):
            step(lambda x: first(x) + second(x), optimizer)
        return weights_of(both)

    assert ranks.run(job) == [[-2 * mean_input(ranks)] * 2] * ranks.size


def test_a_model_goes_through_parallelize_again(ranks):
    def job():
        bare = Lines(0, 0)
        bare[1].requires_grad_(False)
        old, optimizer = parallelize(bare, sgd(bare))
        step(old, optimizer)
        step(*parallelize(bare.requires_grad_(True), optimizer))
        return weights_of(bare)

    assert ranks.run(job) == [[-2 * mean_input(ranks), -mean_input(ranks)]] * ranks.size


def test_freezing_at_every_step_costs_no_exchange_after_the_first(ranks):
    def job():
        parts = [Lines(1), Lines(1)]
        (maker, of_maker), (critic, of_critic) = (parallelize(each, sgd(each, 0.0)) for each in parts)

        def count(freeze):
            before = exchanges_so_far()
            step(critic, of_critic)
            critic.requires_grad_(not freeze)
            step(lambda x: maker(x) + critic(x), of_maker)
            critic.requires_grad_(True)
            return exchanges_so_far() - before

        plain, _, with_freezing = count(False), count(True), count(True)
        return plain, with_freezing

    for plain, with_freezing in ranks.run(job):
        assert with_freezing <= plain == (3 if ranks.backend in ("threads", "xla") and ranks.size > 1 else 0)


@pytest.mark.ranks(backends=["gloo", "nccl"], min_size=2)
def test_a_communication_hook_outlives_unfreezing(ranks):
    def zeros(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer().zero_())
        return future

    def job():
        bare = Lines(1, 1)
        bare[0].requires_grad_(False)
        model, optimizer = parallelize(bare, sgd(bare))
        model.register_comm_hook(None, zeros)
        step(model.requires_grad_(True), optimizer)
        return weights_of(bare)

    assert ranks.run(job) == [[1, 1]] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_ranks_that_unfreeze_other_layers_are_told(ranks):
    def job():
        bare = Lines(0, 0, 0)
        bare[0].requires_grad_(False), bare[1].requires_grad_(False)
        model, optimizer = parallelize(bare, sgd(bare), reproducible=True)
        bare[world().rank == 1].requires_grad_(True)
        return error_of(step, model, optimizer)

    for error in ranks.run(job):
        assert "in a change in which parameters train" in error
        assert "rank 1: 0.weight, float32 (1, 1), frozen" in error


@pytest.mark.ranks(backends=["threads", "gloo", "nccl", "horovod"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(ranks, reentrant):
    from torch.utils.checkpoint import checkpoint

    class Saving(Lines):
        def forward(self, x):
            inner = checkpoint(self[1], x.requires_grad_(), use_reentrant=reentrant, preserve_rng_state=False)
            return (self[0](x) + inner + self[2](x)).sum()

    def job():
        bare = Saving(0, 0, 0)
        model, optimizer = parallelize(bare, sgd(bare))
        for _ in range(2):
            step(model, optimizer)
        return weights_of(bare)

    assert ranks.run(job) == [[-2 * mean_input(ranks)] * 3] * ranks.size


def test_a_finished_job_lets_go_of_its_model_and_optimizer(ranks):
    def job():
        bare = Lines(0)
        model, optimizer = parallelize(bare, sgd(bare, momentum=0.5))
        step(model, optimizer)
        references = [weakref.ref(each) for each in (bare, model, optimizer)]
        del bare, model, optimizer
        world().barrier()
        gc.collect()
        world().barrier()
        return [each() is None for each in references]

    assert ranks.run(job) == [[True] * 3] * ranks.size
