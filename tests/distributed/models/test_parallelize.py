import pytest
import torch
from torch import nn

from instep.distributed import parallelize, world

from helpers import error_of, on_device
from lines import line


def weight_of(model):
    return next(model.parameters()).item()


@pytest.mark.parametrize("reproducible", [False, True])
def test_starts_from_rank_0_and_steps_by_the_mean_gradient(ranks, reproducible):
    def job():
        model = line(10.0 + world().rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer = parallelize(model, optimizer, reproducible=reproducible)
        weights = [weight_of(model)]
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                # Multiples of the world size have a mean that no backend rounds.
                model(on_device([[2.0 * world().size * world().rank]])).sum().backward()
            optimizer.step()
            scheduler.step()
            weights.append(weight_of(model))
        return weights

    gradient = 2 * ranks.size * (ranks.size - 1)
    assert ranks.run(job) == [[10, 10 - gradient / 2, 10 - gradient / 2 - gradient / 4]] * ranks.size


def test_gradients_are_averaged_before_they_can_be_clipped(ranks):
    def job():
        model = line(1.0)
        model, _ = parallelize(model, torch.optim.SGD(model.parameters(), lr=1))
        model(on_device([[2.0 * world().size * world().rank]])).sum().backward()
        return next(model.parameters()).grad.item()

    assert ranks.run(job) == [ranks.size * (ranks.size - 1)] * ranks.size


def test_tied_weights_stay_tied(ranks):
    def job():
        model = nn.Sequential(line(2.0), line(2.0))
        model[1].weight = model[0].weight
        model, optimizer = parallelize(model, torch.optim.SGD(model.parameters(), lr=0.25))
        model(on_device([[1.0]])).sum().backward()
        optimizer.step()
        return [parameter.item() for parameter in model.parameters()]

    assert ranks.run(job) == [[1.0]] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_different_models_are_an_error_on_all_ranks(ranks):
    def job():
        model = nn.Linear(1, 2 + (world().rank == 1), bias=False)
        return error_of(parallelize, model, torch.optim.SGD(model.parameters(), lr=1))

    assert all("rank 1: 3 weights in 1 tensors" in error for error in ranks.run(job))


def test_swapped_arguments_are_named():
    model = line(1.0)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got SGD"):
        parallelize(torch.optim.SGD(model.parameters(), lr=1), model)


def test_any_optimizer_gets_the_mean_gradient_also_through_a_closure(ranks):
    class Fixed(torch.optim.SGD):
        def __init__(self, parameters, rate):
            super().__init__(parameters, lr=rate)

    def job():
        bare = nn.Sequential(line(1.0), line(1.0))
        model, _ = parallelize(bare, Fixed(bare[0].parameters(), 1.0))
        Fixed(bare[1].parameters(), 1.0).step(
            lambda: model(on_device([[2.0 * world().size * world().rank]])).sum().backward()
        )
        return weight_of(bare[1])

    assert ranks.run(job) == [1 - ranks.size * (ranks.size - 1)] * ranks.size


def test_parameters_may_go_unused(ranks):
    def job():
        model = line(1.0)
        model.spare = nn.Parameter(torch.ones(()))
        model, optimizer = parallelize(
            model, torch.optim.SGD(model.parameters(), lr=0.25), find_unused_parameters=True
        )
        for _ in range(2):
            optimizer.zero_grad()
            model(on_device([[1.0]])).sum().backward()
            optimizer.step()
        return [parameter.item() for parameter in model.parameters()]

    assert ranks.run(job) == [[0.5, 1.0]] * ranks.size
