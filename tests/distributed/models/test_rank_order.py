"""How ``reproducible=True`` averages DDP's buckets."""

from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from instep.distributed import parallelize, world
from instep.distributed.backends.torch import gradients


def gradient_of(rank, dtype):
    return torch.randn(1001, generator=torch.Generator().manual_seed(rank), dtype=dtype) * 10**rank


class Dot(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1001, dtype=dtype))

    def forward(self):
        return self.weight * 1


@pytest.mark.ranks(backends=["gloo"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_gradients_are_summed_in_rank_order_with_no_warning(ranks, dtype):
    def job():
        bare = Dot(dtype)
        model, _ = parallelize(bare, torch.optim.SGD(bare.parameters(), lr=1), reproducible=True)
        model().backward(gradient_of(world().rank, dtype))
        return bare.weight.grad

    total = reduce(torch.add, (gradient_of(rank, dtype) for rank in range(ranks.size)))
    # Versions of torch differ in whether a bucket holds complex numbers, which are divided differently.
    tolerance = {} if dtype.is_complex else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(ranks.run(job), [total / ranks.size] * ranks.size, **tolerance)
    assert ranks.warnings == [[]] * ranks.size


def test_the_mean_is_made_from_the_futures_own_value(monkeypatch):
    """NCCL's is one tensor, and no other is safe on the stream that the callback runs on."""
    future = torch.futures.Future()
    work = SimpleNamespace(get_future=lambda: future)
    monkeypatch.setattr(gradients, "_all_gather_single", lambda *tensors, **options: work)
    state, bucket = (
        gradients.HookState(SimpleNamespace(size=lambda: 3)),
        SimpleNamespace(buffer=lambda: torch.ones(2)),
    )
    mean = gradients.average_bucket_in_rank_order(state, bucket)
    future.set_result([torch.tensor([1.0, 10, 2, 20, 6, 60])])
    assert mean.wait().tolist() == [3, 30]
