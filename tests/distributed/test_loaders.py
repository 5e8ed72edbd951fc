import random
from collections import UserDict

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from instep.distributed import eval_loader, local, train_loader, world

from helpers import error_of, exchanges_so_far, forked


class Stream(IterableDataset):
    start = 0

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(11) if worker is None else range(self.start + worker.id, 11, worker.num_workers))


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


def listed(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("data", [torch.arange(11), Stream()], ids=["indexed", "iterable"])
@pytest.mark.parametrize("batch_size", [3, 20])
def test_eval_loader_deals_whole_batches(ranks, data, batch_size):
    batches = [batch.tolist() for batch in torch.arange(11).split(batch_size)]
    dealt = ranks.run(lambda: listed(eval_loader(data, batch_size)))
    assert dealt == [batches[rank :: ranks.size] for rank in range(ranks.size)]


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_a_stream_is_dealt_the_same_with_workers(ranks):
    dealt = ranks.run(lambda: listed(eval_loader(Stream(), 3, **forked(2))))
    assert dealt == [[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [9, 10]]]


def test_loaders_put_batches_on_the_device_and_never_communicate(ranks):
    def job():
        before, data = exchanges_so_far(), [{"x": torch.ones(2), "name": "a"}] * 40
        batches = [next(iter(loader(data, 5))) for loader in (eval_loader, train_loader)]
        return [batch["x"].device == world().device for batch in batches], exchanges_so_far() - before

    assert ranks.run(job) == [([True, True], 0)] * ranks.size


def test_global_batches_are_the_same_at_any_world_size(ranks):
    def two_epochs():
        loader = train_loader(torch.arange(23), 7, seed=3)
        return listed(loader) + listed(loader)

    alone, by_rank = two_epochs(), ranks.run(two_epochs)
    assert len(alone) == 6
    assert alone[:3] != alone[3:]
    assert len({sample for batch in alone[:3] for sample in batch}) == 21
    for batch, shares in zip(alone, zip(*by_rank, strict=True), strict=True):
        assert sorted(sample for share in shares for sample in share) == sorted(batch)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_the_order_is_fixed_by_the_seed_across_releases():
    order = [[6, 5, 3], [0, 2, 1]]
    assert listed(train_loader(torch.arange(7), 3)) == order
    assert listed(train_loader(torch.arange(7), 3, seed=1)) != order


def test_a_loader_built_before_the_job_finds_its_rank(ranks):
    loader = eval_loader(torch.arange(ranks.size), 1)
    assert ranks.run(listed, loader) == [[[rank]] for rank in range(ranks.size)]


def test_a_local_loader_has_all_samples(ranks):
    assert (
        ranks.run(lambda: listed(eval_loader(torch.arange(2), 1, group=local()))) == [[[0], [1]]] * ranks.size
    )


@pytest.mark.ranks(min_size=2)
def test_a_batch_smaller_than_the_world_is_an_error(ranks):
    errors = ranks.run(lambda: error_of(listed, train_loader(torch.arange(9), 1)))
    assert errors == [f"ValueError: A global batch of 1 cannot be shared by {ranks.size} ranks"] * ranks.size


def test_loaders_leave_the_default_generator_alone():
    before = torch.get_rng_state()
    listed(train_loader(torch.arange(9), 3)), listed(eval_loader(torch.arange(9), 3))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("taken", [0, 2, 4])
def test_a_resumed_loader_repeats_its_batches_and_its_workers_randomness(taken):
    loader = train_loader(Noisy(), 3, **forked(2))
    listed(loader)
    batches = iter(loader)
    for _ in range(taken):
        next(batches)
    state, rest = loader.state_dict(), listed(batches) + listed(loader)

    resumed = train_loader(Noisy(), 3, **forked(1, persistent_workers=True))
    resumed.load_state_dict(state)
    assert (listed(resumed) + listed(resumed))[: len(rest)] == rest
    assert len({row[1] for batch in rest for row in batch}) == 3 * len(rest)


def test_set_epoch_picks_the_epoch():
    loader = train_loader(torch.arange(9), 3)
    epochs = [listed(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert [listed(loader), listed(loader)] == epochs[1:]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: eval_loader([1], 0), "batch_size must be at least 1, got 0"),
        (lambda: eval_loader([1], 1, shuffle=True), "takes no shuffle="),
        (lambda: train_loader([1, 2], 3), "batch_size is 3, but the data set has only 2 samples"),
        (lambda: list(train_loader(Stream(), 12)), "batch_size is 12, but Stream gave fewer samples"),
        (lambda: list(train_loader([1, 2], 2, sampler=[0])), "the sampler gives only 1"),
        (lambda: list(train_loader([1, 2], batch_sampler=[[0], []])), "list gave an empty batch"),
        (lambda: train_loader([1, 2]), "needs batch_size"),
        (lambda: train_loader([1], 1, sampler=[0], batch_sampler=[[0]]), "and not both"),
        (lambda: train_loader(Stream(), 1, sampler=[0]), "Stream is a stream, which has none"),
        (lambda: train_loader(DataLoader([1], 1), 1), "give it this DataLoader's data set"),
        (lambda: eval_loader([1], 1, sharded="yes"), "sharded must be True or False"),
        (
            lambda: train_loader([1], 1, sampler=[0]).load_state_dict(train_loader([1], 1).state_dict()),
            "had kind=a shuffle, but this one has a sampler",
        ),
        (
            lambda: train_loader([1], 1, seed=1).load_state_dict(train_loader([1], 1).state_dict()),
            "had seed=0",
        ),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_containers_of_tensors_reach_the_device(ranks):
    def job():
        def collate(samples):
            return UserDict(ids=torch.tensor(samples)), pack_sequence([torch.tensor(samples)])

        encoded, packed = next(iter(eval_loader(range(9), 1, collate_fn=collate)))
        return type(encoded), encoded["ids"].device == packed.data.device == world().device

    assert ranks.run(job) == [(UserDict, True)] * ranks.size


@pytest.mark.parametrize("loader", [eval_loader, train_loader])
@pytest.mark.parametrize("data", [torch.arange(11), Stream()], ids=["indexed", "iterable"])
def test_batches_go_to_the_device_that_is_named(ranks, loader, data):
    def job():
        return [
            next(iter(loader(data, 5 if loader is train_loader else 1, device=name))).device.type
            for name in ("cpu", "meta")
        ]

    assert ranks.run(job) == [["cpu", "meta"]] * ranks.size


def test_a_pass_goes_on_after_a_batch_that_failed_to_load():
    batches = iter(
        train_loader([2, 0, 4], batch_sampler=[[0], [1], [2]], collate_fn=lambda each: 4 // each[0])
    )
    assert next(batches) == 2
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]


@pytest.mark.parametrize("options", [{}, forked(1, persistent_workers=True)])
def test_a_pass_inside_another_leaves_it_alone(options):
    reference = train_loader(torch.arange(9), 3)
    epochs = [listed(reference) for _ in range(3)]
    loader = train_loader(torch.arange(9), 3, **options)
    outer = iter(loader)
    first, inner = next(outer).tolist(), listed(loader)
    assert [[first, *listed(outer)], inner, listed(loader)] == epochs


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_ignites_common_handlers_set_the_epoch(ranks):
    def job():
        from ignite.contrib.engines.common import setup_common_training_handlers

        loader, seen = train_loader(torch.arange(8), 4), []
        trainer = Engine(lambda engine, batch: seen.append(batch.tolist()))
        options = {"with_pbars": False, "stop_on_nan": False, "clear_cuda_cache": False}
        setup_common_training_handlers(trainer, loader.sampler, **options)
        trainer.run(loader, max_epochs=2)
        reference = train_loader(torch.arange(8), 4)
        return seen == listed(reference) + listed(reference), len(loader.sampler)

    assert ranks.run(job) == [(True, 8)] * ranks.size
    assert not [text for caught in ranks.warnings for text in caught if "sampler" in text]


def test_a_worker_init_fn_reaches_the_users_stream():
    def start_late(worker_id):
        get_worker_info().dataset.start += 9

    assert listed(eval_loader(Stream(), 3, **forked(1, worker_init_fn=start_late))) == [[9, 10]]


@pytest.mark.parametrize("epoch", [0, 2])
def test_the_samplers_epoch_counts_for_a_pass_that_has_not_begun(epoch):
    expected, loader = train_loader(range(12), 4), train_loader(range(12), 4)
    expected.set_epoch(epoch)
    early = iter(loader)
    loader.sampler.set_epoch(epoch)
    for batches in (early, loader):
        assert [each.tolist() for each in batches] == [each.tolist() for each in expected]
        assert loader.state_dict() == expected.state_dict()


def test_the_samplers_epoch_leaves_a_resumed_pass_alone():
    stopped, resumed = train_loader(range(12), 4), train_loader(range(12), 4)
    next(rest := iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    batches = iter(resumed)
    resumed.sampler.set_epoch(3)
    assert [each.tolist() for each in batches] == [each.tolist() for each in rest]
