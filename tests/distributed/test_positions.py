import pytest
from torch.utils.data import IterableDataset

from instep.distributed import eval_loader, local, world
from instep.distributed.data.positions import latest_positions

from helpers import forked


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(100, 111))


@pytest.mark.parametrize(
    "workers", [0, pytest.param(2, marks=pytest.mark.ranks(backends=["gloo"], max_size=2))]
)
@pytest.mark.parametrize("data", [range(100, 111), Stream()], ids=["map", "stream"])
def test_positions_are_those_of_the_latest_batch(ranks, data, workers):
    def job():
        loader = eval_loader(data, 3, **forked(workers))
        assert loader.positions is None
        passes = [[(batch.tolist(), loader.positions, latest_positions()) for batch in loader] for _ in "12"]
        return passes, latest_positions()

    batches = [range(3), range(3, 6), range(6, 9), range(9, 11)]
    for rank, result in enumerate(ranks.run(job)):
        own = [([100 + i for i in each], each, each) for each in batches[rank :: ranks.size]]
        assert result == ([own, own], None)


def test_a_loader_on_a_group_of_its_own(ranks):
    def job():
        loader = eval_loader(range(world().rank + 1), 9, group=local())
        return [loader.positions for _ in loader]

    assert ranks.run(job) == [[range(rank + 1)] for rank in range(ranks.size)]


@pytest.mark.parametrize("data", [range(11), Stream()], ids=["map", "stream"])
def test_samples_are_counted_whatever_the_batch_looks_like(data):
    loader = eval_loader(data, 6, collate_fn=lambda samples: {"sum": sum(samples)})
    assert [loader.positions for _ in loader] == [range(6), range(6, 11)]


def test_a_pass_inside_another_leaves_the_outer_ones_positions():
    outer, inner = eval_loader(range(4), 2), eval_loader(range(3), 1)
    seen = []
    for _ in outer:
        list(inner)
        next(iter(inner))
        seen.append(latest_positions())
    assert seen == [range(2), range(2, 4)]


def test_a_batch_that_fails_to_load_does_not_shift_the_rest():
    loader = eval_loader([1, 1, 0, 1, 1], 2, collate_fn=lambda samples: 1 / min(samples))
    next(batches := iter(loader))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    next(batches)
    assert loader.positions == range(4, 5)
