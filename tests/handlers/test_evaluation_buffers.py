"""Which models `evaluate` finds, and what it does with their buffers."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from instep.distributed import eval_loader, launch, parallelize, world
from instep.handlers import Validation, evaluate
from instep.metrics import MeanAbsoluteError

from helpers import error_of, on_device

pytestmark = [pytest.mark.ranks(min_size=2), pytest.mark.filterwarnings("error::UserWarning")]


class Shift(nn.Module):
    """Adds its buffer, which is 1 on rank 0 and more on the others once it has drifted."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(on_device(0.0))
        self.register_buffer("shift", on_device(0.0))

    def drifted(self):
        self.shift.fill_(world().rank + 1)
        return self

    def forward(self, x):
        return x + self.weight + self.shift


def mean_output(step, samples=None, **options):
    evaluator = Engine(step)
    MeanAbsoluteError(lambda output: (output, torch.zeros_like(output))).attach(evaluator, "mean")
    return evaluate(evaluator, eval_loader(torch.zeros(samples or world().size), 1), **options)["mean"]


@dataclass(slots=True)
class Slotted:
    net: nn.Module

    def step(self, engine, batch):
        return self.net(batch)


def through_dict(net):
    nets = {"generator": net}
    return lambda engine, batch: nets["generator"](batch)


def through_comprehension(net):
    nets = [{"a": (net,)}]
    return lambda engine, batch: sum([nets[0][key][0](batch) for key in "a"])


def through_global(net):
    return eval("lambda engine, batch: [nets[key](batch) for key in 'a'][0]", {"nets": {"a": net}})


def through_attributes(net):
    job = SimpleNamespace(data=[[0] * 1000] * 100_000, parts=SimpleNamespace(nets=[net]))
    return torch.no_grad()(lambda engine, batch: job.parts.nets[0](batch))


def through_class(net):
    class Step(dict):
        nets = (net,)

        def __call__(self, engine, batch):
            return self.predict(batch)

        def predict(self, batch):
            return self.nets[0](batch)

    return Step()


def through_subclass_of_engine(net):
    class Evaluator(Engine):
        def step(self, engine, batch):
            return self._net(batch)

    evaluator = Evaluator(lambda engine, batch: None)
    evaluator._net = net
    return evaluator.step


STEPS = {
    "a class": through_class,
    "a subclass of Engine": through_subclass_of_engine,
    "a dict": through_dict,
    "nested containers": through_comprehension,
    "a global": through_global,
    "attributes, beside much data": through_attributes,
    "a partial": lambda net: partial(lambda engine, batch, nets: nets[0](batch), nets=[net]),
    "a default": lambda net: lambda engine, batch, *, nets=(net,): nets[0](batch),
    "a method": lambda net: Slotted(net).step,
    "a ModuleDict": lambda net: Slotted(nn.Sequential(net)).step,
}


@pytest.mark.ranks(backends=["gloo", "nccl"])
@pytest.mark.parametrize("way", STEPS)
def test_a_ddp_is_found_and_a_rank_may_have_no_batch(ranks, way):
    def job():
        net = DistributedDataParallel(Shift())
        net(on_device([0.0])).sum().backward()
        net.module.drifted()
        mean = mean_output(STEPS[way](net), samples=world().size - 1)
        net.zero_grad()
        (net(on_device([0.0])) * 2 * world().rank).sum().backward()
        return mean, net.module.shift.item(), net.module.weight.grad.item()

    assert ranks.run(job) == [(1, 1, ranks.size - 1)] * ranks.size


@pytest.mark.parametrize("form", [list, iter, lambda models: {"a": models[0], "b": [models[1]]}])
def test_several_models_may_be_named(ranks, form):
    def job():
        first, second = Shift().drifted(), Shift().drifted()
        return mean_output(lambda engine, batch: second(first(batch)), model=form([first, second]))

    assert ranks.run(job) == [2] * ranks.size


def test_validation_takes_several_models(ranks):
    def job():
        models, trainer = [Shift().drifted(), Shift().drifted()], Engine(lambda engine, batch: None)
        Validation(Engine(lambda engine, batch: None), [0], model=iter(models)).attach(trainer)
        trainer.run([0])
        return [model.shift.item() for model in models], error_of(
            partial(Validation, model="net"), trainer, []
        )

    for shifts, error in ranks.run(job):
        assert shifts == [1, 1]
        assert "model must be a torch.nn.Module, or a list or dict of them, got 'net'" in error


def test_another_model_whose_buffers_differ_is_warned_of_and_left(ranks):
    with pytest.warns(UserWarning, match=r"refers to nets\['generator'\], whose buffer shift .* model="):
        means = ranks.run(lambda: mean_output(through_dict(Shift().drifted())))
    assert means == [(ranks.size + 1) / 2] * ranks.size
    assert [len(caught) for caught in ranks.warnings] == [1] * ranks.size


def test_a_model_that_is_alike_or_inside_a_replica_gets_no_warning(ranks):
    def job():
        bare, frozen = Shift(), Shift()
        wrapped, _ = parallelize(bare, torch.optim.SGD(bare.parameters()))
        bare.drifted()
        return mean_output(lambda engine, batch: frozen(bare(batch))), wrapped.training

    assert ranks.run(job) == [(1, True)] * ranks.size


@pytest.mark.parametrize("is_replica", [True, False])
def test_caches_are_left_alone(ranks, is_replica):
    def job():
        rank, model = world().rank, Shift()
        model.register_buffer("grown", on_device([0.0] * (2 + rank)))
        model.register_buffer("unsaved", on_device(float(rank)), persistent=False)
        model.register_buffer("lazy", on_device(7.0) if rank else None)
        step, options = (
            through_dict(model.drifted() if is_replica else model),
            {"model": model} if is_replica else {},
        )
        means = [mean_output(step, **options) for _ in range(2)]
        return means, len(model.grown), model.unsaved.item(), model.lazy is None

    expected = [([int(is_replica)] * 2, 2 + rank, rank, rank == 0) for rank in range(ranks.size)]
    assert ranks.run(job) == expected


@pytest.mark.parametrize("drift", [0, 1])
def test_a_model_beyond_the_search_is_noticed_as_it_is_called(drift, recwarn):
    def job():
        norm = nn.Sequential(nn.BatchNorm1d(1)).eval()
        norm[0].running_mean += drift * world().rank
        far = [None] * 300 + [norm]
        evaluate(Engine(lambda engine, batch: far[300](torch.ones(1, 1))), [0, 0] * (world().rank < 2))

    # A new world, since the matrix's workers may hold models that earlier tests gave to parallelize.
    launch(job, backend="threads", nprocs=3)
    texts = {str(each.message).partition(" differs")[0] for each in recwarn}
    assert texts == (
        {"The evaluator's step calls a Sequential whose buffer 0.running_mean"} if drift else set()
    )
