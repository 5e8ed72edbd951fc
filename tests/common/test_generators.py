import pytest
import torch

from instep.common.generators import torch_state


def test_the_state_is_the_one_that_torch_gives():
    torch.randn(3)
    assert torch.equal(torch_state(), torch.get_rng_state())


@pytest.mark.ranks(backends=["threads"])
def test_threads_that_read_the_generators_amid_garbage_do_not_deadlock(ranks):
    def job():
        before = torch_state()
        for _ in range(3000):
            cycle = [torch.zeros(3)]
            cycle.append(cycle)
            torch.set_rng_state(torch_state())
        return torch.equal(torch_state(), before)

    assert ranks.run(job) == [True] * ranks.size
