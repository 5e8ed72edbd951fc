import math

import numpy as np
import pytest
import torch

from instep.distributed import local, world
from instep.distributed.exchange import wire

from helpers import error_of, exchanges_so_far, on_device

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float16, torch.float64]


def test_each_rank_knows_its_place(ranks):
    def job():
        before, group = exchanges_so_far(), world()
        alone = local()
        places = group.rank, group.local_rank, group.size, group.backend, alone.rank, alone.size
        return places, alone.device == group.device, exchanges_so_far() - before

    expected = [((rank, rank, ranks.size, ranks.backend, 0, 1), True, 0) for rank in range(ranks.size)]
    assert ranks.run(job) == expected


@pytest.mark.ranks(backends=["gloo", "threads", "nccl", "xla"])
def test_each_rank_has_its_own_accelerator(ranks):
    devices = ranks.run(lambda: str(world().device))
    assert len(set(devices)) == (ranks.size if ranks.backend in ("nccl", "xla") else 1)


def test_all_gather_takes_nested_values_of_uneven_shape(ranks):
    def value(rank):
        tensors = [torch.arange(2 * rank).reshape(rank, 2).to(dtype) for dtype in DTYPES]
        return {"tensors": tensors, 3: ("né" * rank, None, 2**70 + rank, -0.0), "long": "x" * 5000 * rank}

    for gathered in ranks.run(lambda: world().all_gather(value(world().rank))):
        assert repr(gathered) == repr([value(rank) for rank in range(ranks.size)])


def test_tensors_from_the_device_arrive_on_the_device(ranks):
    def job():
        gathered = world().all_gather(on_device([world().rank]))
        return [(tensor.device == world().device, tensor.tolist()) for tensor in gathered]

    assert ranks.run(job) == [[(True, [rank]) for rank in range(ranks.size)]] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_counts_beyond_float32_stay_exact(ranks):
    def job():
        count = {0: 16777217, 1: 2}.get(world().rank, 0)
        return world().all_reduce(count), world().all_reduce(on_device(count)).item()

    assert ranks.run(job) == [(16777219, 16777219)] * ranks.size


def test_all_reduce_combines_element_by_element_and_leaves_its_input(ranks):
    def job():
        value = {"n": world().rank + 1, "t": [torch.tensor([world().rank + 1.0, -1.0])]}
        results = {op: world().all_reduce(value, op) for op in ("sum", "mean", "prod", "min", "max")}
        assert value["t"][0].tolist() == [world().rank + 1.0, -1.0]
        return {op: (result["n"], result["t"][0][0].item()) for op, result in results.items()}

    n = ranks.size
    right = {"sum": n * (n + 1) // 2, "mean": (n + 1) / 2, "prod": math.factorial(n), "min": 1, "max": n}
    assert ranks.run(job) == [{op: (value, value) for op, value in right.items()}] * n


@pytest.mark.parametrize("length", [0, 3, 100_001])
def test_broadcast_gives_the_sources_value(ranks, length):
    def job():
        source = world().size - 1
        value = {"data": torch.arange(length) + source} if world().rank == source else object()
        return torch.equal(world().broadcast(value, src=source)["data"], torch.arange(length) + source)

    assert ranks.run(job) == [True] * ranks.size


def test_works_in_inference_mode(ranks):
    def job():
        with torch.inference_mode():
            return world().broadcast(torch.ones(5000)).sum().item(), world().all_reduce(1)

    assert ranks.run(job) == [(5000, ranks.size)] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_unequal_shapes_are_an_error_on_all_ranks(ranks):
    for error in ranks.run(lambda: error_of(world().all_reduce, torch.ones(2 + (world().rank == 1)))):
        assert "rank 1: a torch.float32 tensor of shape (3,)" in error


@pytest.mark.ranks(min_size=2)
def test_a_value_that_cannot_be_sent_is_an_error_on_all_ranks(ranks):
    def job():
        return error_of(world().all_gather, {1} if world().rank == 1 else 1), world().all_reduce(1)

    for error, afterwards in ranks.run(job):
        assert "Cannot send a set" in error
        assert afterwards == ranks.size


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"op must be one of 'sum'.*got 'avg'"):
        world().all_reduce(1, "avg")
    with pytest.raises(ValueError, match="src must be a rank from 0 to 0, got 1"):
        world().broadcast(1, src=1)
    with pytest.raises(TypeError, match="all_reduce takes numbers"):
        world().all_reduce("text")


def test_a_process_that_has_not_joined_its_job_is_warned(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.warns(UserWarning, match="one of 4, but has not joined"):
        assert world().size == 1


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(6).reshape(2, 3).T,
        torch.arange(6)[::6],
        torch.tensor(1.5),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(0, 3),
        np.arange(4.0)[::-1],
        [math.nan, math.inf, 1j, b"\x00", True, "\ud800"],
        {("a", 1): {"list": ["tensor", 0]}},
    ],
    ids=range(8),
)
def test_the_wire_returns_what_it_was_given(value):
    assert repr(wire.decode(wire.encode(value), torch.device("cpu"))) == repr(value)
