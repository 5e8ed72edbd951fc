"""What the loaders need to be alike on all ranks is checked, and a sound job hears nothing of it."""

import random
import time

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset, random_split

from instep.distributed import eval_loader, parallelize, train_loader, world

from data_sources import Counting
from helpers import error_of, exchanges_so_far, mine

pytestmark = [pytest.mark.ranks(min_size=2), pytest.mark.filterwarnings("error::UserWarning")]


class Files(Dataset):
    def __init__(self, paths):
        self.paths, self.loaded = paths, [None] * len(paths)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.loaded[index] = index
        return index


def split(seed):
    return random_split(range(40), [20, 20], generator=torch.Generator().manual_seed(seed))[0]


def one_pass_and_an_exchange(build):
    def job():
        loader = build(min(world().rank, 1))
        list(loader)
        world().barrier()

    return job


@pytest.mark.parametrize(
    ("build", "texts"),
    [
        (
            lambda odd: eval_loader(range(10 - 4 * odd), 2),
            ["rank 0: 10 samples", ": 6 samples", "sharded=True"],
        ),
        (lambda odd: eval_loader(Counting(10 - 4 * odd), 2), ["rank 0: 10 samples", ": 6 samples"]),
        (lambda odd: eval_loader(range(10), 2 + odd), ["the batch size of eval_loader", "rank 0: 2", ": 3"]),
        (lambda odd: eval_loader(split(odd), 2), ["the split that eval_loader reads", "manual_seed"]),
        (lambda odd: eval_loader(range(9), 2, sharded=bool(odd)), ["whether eval_loader is sharded"]),
        (lambda odd: train_loader(range(8 + 4 * odd), 8), ["rank 0: 8 samples", ": 12 samples"]),
        (lambda odd: train_loader(range(9), 6 + odd), ["the batch size of train_loader"]),
        (lambda odd: train_loader(range(20), 5, sampler=range(odd, 20, 2)), ["order that", "sharded=True"]),
    ],
)
def test_a_sure_difference_is_an_error_on_all_ranks_which_stay_in_step(ranks, build, texts):
    by_rank = ranks.run(lambda: (error_of(one_pass_and_an_exchange(build)), world().all_reduce(1)))
    for error, total in by_rank:
        assert "MismatchError: The ranks disagree about" in error
        assert all(text in error for text in texts)
        assert total == ranks.size


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (
            lambda odd: train_loader(range(20), 5, seed=42 + odd),
            r"seed of train_loader:\n  rank 0: 42\n.*: 43",
        ),
        (lambda odd: train_loader(split(odd), 5), "the split that train_loader reads"),
        (lambda odd: train_loader(Counting(odd, 20, 2), 5), r"(?s)first batch of train_loader.*sharded=True"),
        (lambda odd: eval_loader(Counting(odd, 12, 2), 2), r"(?s)first batch of eval_loader.*sharded=True"),
        (lambda odd: eval_loader(list(range(odd, 12, 2)), 2), r"(?s)what is in eval_loader.*sharded=True"),
        (lambda odd: eval_loader(TensorDataset(torch.arange(9.0) + odd), 2), "what is in eval_loader's"),
        (
            lambda odd: train_loader(Files(random.Random(odd).sample("abcdefghi", 9)), 5),
            "Sort any list of files",
        ),
        (lambda odd: train_loader(Counting(99), 2 * world().size, sharded=True), "leave sharded= out"),
    ],
)
def test_a_likely_difference_is_one_warning(ranks, build, text):
    def job():
        loader = build(min(world().rank, 1))
        for _ in range(2):
            list(loader)
            world().barrier()

    with pytest.warns(UserWarning, match=text):
        ranks.run(job)
    assert [len(caught) for caught in ranks.warnings] == [1] * ranks.size


def peeking(cure):
    loader = train_loader(range(20), 5)
    if world().rank == 0:
        next(iter(loader))
    world().barrier()
    if cure:
        loader.set_epoch(0)
    list(loader)
    world().barrier()


def test_a_peek_on_one_rank_is_told_unless_the_epoch_is_set(ranks):
    ranks.run(peeking, True)
    with pytest.warns(UserWarning, match=r"(?s)the epoch of train_loader:\n  rank 0: 1.*set_epoch"):
        ranks.run(peeking, False)


def test_a_sound_job_has_no_warning_and_no_exchange_of_its_own(ranks):
    def job():
        files = Files([f"/scratch/{world().rank}/{name}.png" for name in "abcdefghijklmno"])
        before = exchanges_so_far()
        if world().rank == 0:
            next(iter(train_loader(split(0), 7, seed=9)))
            time.sleep(0.1)
        for _ in range(2):
            for loader in (train_loader(files, 5), eval_loader(files, 2), eval_loader(split(0), 3)):
                list(loader)
            world().barrier()
        return exchanges_so_far() - before

    assert ranks.run(job) == [2] * ranks.size


@pytest.mark.ranks(max_size=3)
def test_unequal_lengths_are_found_before_a_rank_waits_for_gradients(ranks):
    def job():
        model = nn.Linear(1, 1)
        model, _ = parallelize(model, torch.optim.SGD(model.parameters(), lr=1))
        for batch in train_loader(torch.ones(mine([8], 12), 1), 4):
            model(batch).sum().backward()
        world().barrier()

    for error in ranks.run(error_of, job):
        assert "rank 0: 8 samples" in error
        assert ": 12 samples" in error


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_a_rank_that_waits_is_told_the_lengths(ranks, monkeypatch):
    def job():
        batches = iter(train_loader(range(mine([4], 8)), 4))
        for _ in range(1 + world().rank):
            next(batches)
        time.sleep(3 * world().rank)
        return error_of(world().barrier)

    monkeypatch.setenv("INSTEP_TIMEOUT", "4")
    with pytest.warns(UserWarning, match=r"(?s)Waited.*rank 0: 4 samples\n  rank 1: 8 samples"):
        assert all(error.startswith("MismatchError") for error in ranks.run(job))
