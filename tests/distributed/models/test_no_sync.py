import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from instep.distributed import local, parallelize, world

from helpers import exchanges_so_far, on_device
from lines import Lines, gradients_of, line, mean_input, own_input, sgd, step, weights_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def own_inputs(ranks):
    return [2 * ranks.size * rank + ranks.size for rank in range(ranks.size)]


@pytest.mark.parametrize("reproducible", [False, True])
def test_gradients_stay_on_their_rank_until_a_pass_outside(ranks, reproducible):
    def job():
        bare, loss = Lines(0), Lines(0).to(world().device)
        model, optimizer = parallelize(bare, sgd(nn.ModuleList([bare, loss])), reproducible=reproducible)
        before = exchanges_so_far()
        for _ in range(2):
            with model.no_sync():
                (model(own_input()) + loss(own_input())).backward()
        inside = gradients_of(bare) + gradients_of(loss), exchanges_so_far() - before
        (model(own_input()) + loss(own_input())).backward()
        optimizer.step()
        return inside, weights_of(bare) + weights_of(loss)

    assert ranks.run(job) == [(([2 * x] * 2, 0), [-3 * mean_input(ranks)] * 2) for x in own_inputs(ranks)]


def test_the_last_forward_pass_decides(ranks):
    def job():
        bare = Lines(0)
        model, optimizer = parallelize(bare, sgd(bare))
        with model.no_sync(), model.no_sync():
            output = model(own_input())
        output.backward()
        deferred = gradients_of(bare)
        optimizer.zero_grad()
        with model.no_sync():
            output = model(own_input())
        (output + model(own_input())).backward()
        return deferred + gradients_of(bare)

    assert ranks.run(job) == [[x, 2 * mean_input(ranks)] for x in own_inputs(ranks)]


def test_ranks_may_accumulate_different_numbers_of_batches(ranks):
    def job():
        bare = Lines(0)
        model, optimizer = parallelize(bare, sgd(bare))
        with model.no_sync():
            for _ in range(world().rank):
                model(on_device([[2.0 * world().size]])).backward()
        model(on_device([[0.0]])).backward()
        optimizer.step()
        return weights_of(bare)

    assert ranks.run(job) == [[-ranks.size * (ranks.size - 1)]] * ranks.size


@pytest.mark.parametrize("unused", [False, True])
@pytest.mark.parametrize("stop", [1, 2])
@pytest.mark.parametrize("defers", [False, True])
def test_restored_gradients_give_the_bits_of_an_undisturbed_run(ranks, defers, stop, unused):
    def job():
        inputs = torch.rand(3, 1, 1, generator=torch.Generator().manual_seed(world().rank))

        def build():
            bare = Lines(0.1, 0.2)
            options = {"reproducible": world().size > 2, "find_unused_parameters": unused}
            return parallelize(bare, sgd(bare, 0.3), **options)

        def accumulate(model, batches):
            for batch in batches:
                with model.no_sync() if defers else nullcontext():
                    model(on_device(batch)).square().backward()

        def finish(model, optimizer):
            model(on_device(inputs[2]), skip=[1] if unused else []).square().backward()
            optimizer.step()
            return weights_of(model)

        undisturbed, resumed = build(), build()
        accumulate(undisturbed[0], inputs[:stop])
        for saved, parameter in zip(undisturbed[0].parameters(), resumed[0].parameters(), strict=True):
            parameter.grad = on_device(saved.grad.cpu().clone())
        for model, _ in (undisturbed, resumed):
            accumulate(model, inputs[stop:2])
        return finish(*undisturbed), finish(*resumed)

    by_rank = ranks.run(job)
    assert by_rank == [(by_rank[0][0], by_rank[0][0])] * ranks.size


def test_a_layer_that_was_just_unfrozen_and_only_the_deferred_pass_used(ranks):
    def job():
        bare = Lines(0, 0, 0)
        bare[0].requires_grad_(False)
        model, optimizer = parallelize(bare, sgd(bare), find_unused_parameters=True)
        with model.requires_grad_(True).no_sync():
            model(own_input()).backward()
        model(own_input(), skip=[0, 1]).backward()
        optimizer.step()
        return weights_of(bare)

    mean = mean_input(ranks)
    assert ranks.run(job) == [[-mean, -mean, -2 * mean]] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_a_step_with_gradients_that_were_not_averaged_is_told_once(ranks):
    def job():
        bare = Lines(0)
        model, optimizer = parallelize(bare, sgd(bare))
        for _ in range(2):
            with model.no_sync():
                step(model, optimizer)

    with pytest.warns(UserWarning, match=r"not averaged \(0.weight\)"):
        ranks.run(job)
    assert [len(each) for each in ranks.warnings] == [1] * ranks.size


@pytest.mark.ranks(backends=["gloo", "nccl"], min_size=2)
def test_training_without_the_wrapper_is_told(ranks):
    def job():
        bare = Lines(0)
        step(bare, parallelize(bare, sgd(bare))[1])

    with pytest.warns(UserWarning, match="with the model that parallelize returned"):
        ranks.run(job)


@pytest.mark.parametrize("reproducible", [False, True])
def test_copies_of_the_model_work_and_leave_it_alone(ranks, reproducible):
    def job():
        bare = line(2)
        model, optimizer = parallelize(bare, sgd(bare), reproducible=reproducible)
        with model.no_sync():
            copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        with copies[0].no_sync(), copies[1].no_sync():
            step(lambda x: model(x).sum(), optimizer)
            outputs = [each(on_device([[1.0]])).item() for each in copies]
        keys = [key.removeprefix("module.") for key in model.state_dict()]
        return outputs, weights_of(model), keys, b"instep" in pickle.dumps(bare)

    assert ranks.run(job) == [([2, 2], [2 - mean_input(ranks)], ["weight"], False)] * ranks.size


@pytest.mark.ranks(backends=["gloo", "horovod"])
def test_the_model_still_compiles(ranks):
    def job():
        bare = Lines(0, 0)
        bare[0].requires_grad_(False)
        model, optimizer = parallelize(bare, sgd(bare))
        compiled = torch.compile(model, backend="eager")
        step(compiled, optimizer)
        bare.requires_grad_(True)
        optimizer.zero_grad()
        with compiled.no_sync():
            compiled(own_input()).backward()
        compiled(own_input()).backward()
        optimizer.step()
        return weights_of(bare)

    assert ranks.run(job) == [[-2 * mean_input(ranks), -3 * mean_input(ranks)]] * ranks.size


def test_a_model_on_one_rank_has_it_and_can_be_scripted():
    bare = line(2)
    model, _ = parallelize(bare, sgd(bare), group=local())
    with model.no_sync():
        model(on_device([[3.0]])).sum().backward()
    assert gradients_of(model) == [3]
    assert torch.jit.script(model)(on_device([[3.0]])).item() == 6


def test_a_models_own_method_of_that_name_stays():
    class Own(Lines):
        def no_sync(self):
            return "own"

    bare = Own(0)
    assert parallelize(bare, sgd(bare), group=local())[0].no_sync() == "own"
