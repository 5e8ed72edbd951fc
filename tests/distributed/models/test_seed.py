import random

import numpy as np
import pytest
import torch

from instep.distributed import local, parallelize, world

from helpers import on_device
from lines import Lines, sgd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def draws(seed, **options):
    """A dropout mask on the device, and then a number from each of the host's generators."""
    bare = Lines(0)
    parallelize(bare, sgd(bare), seed=seed, **options)
    mask = tuple(torch.nn.functional.dropout(on_device([1.0] * 64)).tolist())
    return mask, torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()


@pytest.mark.ranks(backends=["gloo", "nccl", "horovod", "xla"])
def test_each_rank_and_seed_has_a_stream_of_its_own_that_repeats(ranks):
    first, again, other = (ranks.run(draws, seed) for seed in (0, 0, 1))
    assert len({draw for each in first + other for draw in each}) == 8 * ranks.size
    # XLA's CPU replicas are threads, and take turns at the host's generators.
    repeating = slice(1 if ranks.backend == "xla" else None)
    assert [each[repeating] for each in again] == [each[repeating] for each in first]


@pytest.mark.ranks(backends=["gloo", "nccl", "horovod"], min_size=2)
def test_ranks_of_different_groups_differ_too(ranks):
    assert len(set(ranks.run(lambda: draws(0, group=local())))) == ranks.size


@pytest.mark.ranks(backends=["threads"], min_size=2)
def test_threads_draw_different_numbers_and_are_told_that_they_will_not_repeat(ranks):
    with pytest.warns(UserWarning, match="threads that share the host's generators"):
        by_rank = ranks.run(draws, 0)
    assert len({draw for each in by_rank for draw in each}) == 4 * ranks.size


@pytest.mark.ranks(backends=["gloo", "nccl", "horovod"])
def test_without_a_seed_nothing_is_drawn_or_seeded(ranks):
    def job():
        bare = Lines(0, 0)
        bare[0].requires_grad_(False)
        torch.manual_seed(world().rank)
        before = torch.get_rng_state()
        model, _ = parallelize(bare, sgd(bare))
        model.requires_grad_(True)(on_device([[1.0]])).backward()
        return torch.equal(before, torch.get_rng_state())

    assert ranks.run(job) == [True] * ranks.size


@pytest.mark.parametrize(("seed", "error"), [(-1, ValueError), (0.5, TypeError), (True, TypeError)])
def test_a_seed_is_a_whole_number_from_0(seed, error):
    with pytest.raises(error, match="seed must be"):
        draws(seed)
