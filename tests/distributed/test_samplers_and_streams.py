"""train_loader on samplers and streams, and both loaders on data that is sharded already."""

import logging
import random
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from instep.distributed import eval_loader, train_loader, world
from instep.distributed.data.training.shards import READ_AHEAD
from instep.metrics import Average

from data_sources import SHARDS, SOURCES, Bookmarked, Buffered, Counting, Endless, Stateful
from helpers import error_of, exchanges_so_far, forked

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def listed(batches):
    return [batch.tolist() for batch in batches]


def loader_of(source, **more):
    data, options = SOURCES[source](23)
    return train_loader(data, 5, seed=3, **options, **more)


def joined(by_rank):
    return [sorted(sample for share in shares for sample in share) for shares in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("source", SOURCES)
def test_global_batches_are_the_same_at_any_world_size(ranks, source):
    def two_epochs():
        # The ranks' own generators differ, as they do in a real job.
        torch.rand(world().rank), [random.random() for _ in range(world().rank)]
        loader, before = loader_of(source), exchanges_so_far()
        batches = listed(loader) + listed(loader)
        assert exchanges_so_far() == before
        world().barrier()
        return batches

    alone = two_epochs()
    assert len(alone) >= 6
    assert joined(ranks.run(two_epochs)) == joined([alone])


@pytest.mark.parametrize("source", SOURCES)
def test_a_state_from_one_rank_goes_on_at_any_world_size(ranks, source):
    loader = loader_of(source)
    listed(loader)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), listed(batches) + listed(loader)

    def job():
        resumed = loader_of(source)
        resumed.load_state_dict(state)
        return listed(resumed) + listed(resumed)

    assert joined(ranks.run(job)) == joined([rest])


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_from_between_passes_starts_the_next(source, workers):
    loader, resumed = loader_of(source, **forked(workers)), loader_of(source, **forked(workers))
    listed(loader), listed(loader)
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == listed(loader)


@pytest.mark.parametrize("source", ["weights", "buckets", "buffered stream"])
def test_the_order_follows_the_seed_and_epoch_and_leaves_the_generators_alone(source):
    before = torch.get_rng_state(), random.getstate()
    loader, (data, options) = loader_of(source), SOURCES[source](23)
    first, second, reseeded = listed(loader), listed(loader), listed(train_loader(data, 5, seed=4, **options))
    assert second != first != reseeded
    assert first == listed(loader_of(source))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_a_sampler_gives_the_order_and_a_short_last_batch_is_dropped():
    loader = train_loader(torch.arange(10, 20), 2, sampler=torch.tensor([9, 0, 0, 3, 5]))
    assert (len(loader), listed(loader)) == (2, [[19, 10], [10, 13]])


def test_an_endless_sampler_resumes_beyond_its_first_chunk():
    loader, resumed = (train_loader(range(999), 50_000, sampler=Endless(999), collate_fn=sum) for _ in "ab")
    batches = iter(loader)
    assert len(set(islice(batches, 7))) > 1
    resumed.load_state_dict(loader.state_dict())
    assert list(islice(resumed, 2)) == list(islice(batches, 2))


@pytest.mark.ranks(backends=["threads", "xla"])
def test_other_ranks_draws_do_not_reach_a_sampler(ranks):
    def job():
        loader, batches = loader_of("weights"), []
        for _ in range(30):
            batches += listed(loader)
            [torch.rand(99) for _ in range(20)]
        return batches

    assert joined(ranks.run(job)) == joined([job()])


@pytest.mark.parametrize(
    "wrap", [lambda each: {"sampler": each}, lambda each: {"batch_sampler": BatchSampler(each, 2, False)}]
)
def test_a_sampler_that_splits_by_rank_needs_sharded(ranks, wrap):
    def job():
        data = torch.arange(4 * world().size)
        options = wrap(DistributedSampler(data, world().size, world().rank))
        loader = train_loader(data, 2 * world().size, sharded=True, **options)
        return (
            error_of(lambda: train_loader(data, 2 * world().size, **options)),
            listed(loader),
            listed(loader),
        )

    errors, first, second = zip(*ranks.run(job), strict=True)
    assert all(
        "DistributedSampler splits the data by rank" in each and "sharded=True" in each for each in errors
    )
    assert sorted(chain(*joined(first))) == list(range(4 * ranks.size))
    assert first != second


@pytest.mark.ranks(min_size=2)
def test_a_batch_that_is_too_small_to_share_is_repeated_with_a_warning(ranks):
    with pytest.warns(UserWarning, match=f"a batch of 1, which {ranks.size} ranks cannot share"):
        by_rank = ranks.run(lambda: listed(train_loader(range(9), batch_sampler=[[7], [8]])))
    assert by_rank == [[[7], [8]]] * ranks.size
    assert [len(caught) for caught in ranks.warnings] == [1] * ranks.size


@pytest.mark.parametrize("kind", [Stateful, Bookmarked])
def test_a_stream_with_a_state_is_not_read_again(kind):
    loader, stream = train_loader(kind(100), 10), kind(100)
    batches = iter(loader)
    listed(islice(batches, 7))
    resumed = train_loader(stream, 10)
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == listed(batches)
    assert stream.reads == 30


def test_a_peek_costs_a_stream_no_samples():
    loader = train_loader(Stateful(12), 3)
    next(iter(loader))
    assert sorted(chain(*listed(loader))) == list(range(12))


class Unseeded(Counting):
    def __iter__(self):
        return iter(random.SystemRandom().sample(self.values, len(self.values)))


@pytest.mark.parametrize(
    "build",
    [lambda: train_loader(Unseeded(9999), 5), lambda: train_loader(range(9999), 5, sampler=Unseeded(9999))],
    ids=["stream", "sampler"],
)
def test_an_order_that_does_not_repeat_is_told_at_the_resume(build):
    loader, resumed = build(), build()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="train_loader cannot resume exactly"):
        next(iter(resumed))


@pytest.mark.parametrize("kind", [Counting, lambda *bounds: list(range(*bounds))], ids=["stream", "list"])
def test_a_sharded_evaluation_takes_every_sample(ranks, kind):
    def job():
        metric = Average()
        for batch in eval_loader(kind(world().rank, 12, world().size), 2, sharded=True):
            metric.update(batch.reshape(-1, 1))
        return float(metric.compute()), metric.num_samples

    assert ranks.run(job) == [(5.5, 12)] * ranks.size


@pytest.mark.parametrize("kind", SHARDS)
@pytest.mark.parametrize("shortest", [0, 3, READ_AHEAD, 2 * READ_AHEAD + 1])
def test_ranks_end_a_pass_together_when_the_first_runs_out(ranks, kind, shortest):
    def job():
        size, rank = world().size, world().rank
        samples = 2 * shortest + 1 + 40 * (size - 1 - rank)
        loader = train_loader(SHARDS[kind](1000 * rank, 1000 * rank + samples), 2 * size, sharded=True)
        before, passes = exchanges_so_far(), [listed(loader) for _ in range(3)]
        own = all(len(batch) == 2 and batch[0] // 1000 == rank for each in passes for batch in each)
        return list(map(len, passes)), own, exchanges_so_far() - before

    exchanges = 3 * (shortest // READ_AHEAD + 1) if ranks.size > 1 else 0
    assert ranks.run(job) == [([shortest] * 3, True, exchanges)] * ranks.size


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
@pytest.mark.parametrize(("samples", "expected"), [([6, 4], 1), ([4, 4], 0)])
def test_the_log_tells_of_a_pass_that_was_cut_short(ranks, samples, expected):
    def job():
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("instep").addHandler(handler)
        listed(train_loader(Counting(samples[world().rank]), 2, sharded=True))
        logging.getLogger("instep").removeHandler(handler)
        return sum("rank 1 ran out of data" in line for line in lines)

    assert ranks.run(job) == [expected, 0]


def test_a_sharded_stream_of_batches_is_taken_as_it_is(ranks):
    def job():
        rank = world().rank
        return listed(train_loader(DataLoader(Counting(10 * rank, 11 * rank + 4), 2), sharded=True))

    assert ranks.run(job) == [[[10 * r, 10 * r + 1], [10 * r + 2, 10 * r + 3]] for r in range(ranks.size)]


@pytest.mark.ranks(min_size=2)
def test_a_rank_that_fails_to_read_its_shard_is_named(ranks):
    def job():
        stream = (1 // (index - 20 * world().rank + 1 if world().rank == 1 else 1) for index in range(99))
        return error_of(listed, train_loader(stream, world().size, sharded=True))

    errors = ranks.run(job)
    assert errors.pop(1).startswith("ZeroDivisionError")
    assert all(each.startswith("RankFailedError: Rank 1 failed") for each in errors)


@pytest.mark.ranks(min_size=2)
def test_a_sharded_state_belongs_to_its_rank_and_world(ranks):
    def started():
        loader = train_loader(Buffered(100 * world().rank, 100 * world().rank + 30), 5, sharded=True)
        next(iter(loader))
        return loader

    states = ranks.run(lambda: started().state_dict())
    errors = ranks.run(lambda: error_of(started().load_state_dict, states[0]))
    assert errors[0] is None
    assert f"had shard=(0, {ranks.size}), but this one has (1, {ranks.size})" in errors[1]
    alone = started()
    with pytest.warns(UserWarning, match=f"sharded over {ranks.size} ranks and is now over 1"):
        alone.load_state_dict(states[1])
    assert len(listed(alone)) == 6


class Reshuffling(Bookmarked):
    """Each pass that it begins has another order."""

    passes = 0

    def __iter__(self):
        self.passes += not self.bookmark
        self.values = random.Random(self.passes).sample(sorted(self.values), len(self.values))
        return super().__iter__()

    def state_dict(self):
        return {**super().state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.passes = state["passes"]


class Sticky(Bookmarked):
    """Every pass begins at the state that it has loaded."""

    def __iter__(self):
        for position, value in enumerate(self.values[self.bookmark :], self.bookmark + 1):
            self.position = position
            yield value


@pytest.mark.ranks(min_size=2, max_size=2)
@pytest.mark.parametrize("kind", [Stateful, Reshuffling])
@pytest.mark.parametrize("surplus", [4, 4 * READ_AHEAD])
def test_the_longer_shard_has_a_new_order_in_each_pass_and_after_a_resume(ranks, kind, surplus):
    def build():
        start = 100 * world().rank
        return train_loader(kind(start, start + 6 + surplus * world().rank), 4, sharded=True)

    def job():
        loader, resumed = build(), build()
        passes = [listed(loader), listed(loader)]
        resumed.load_state_dict(loader.state_dict())
        passes += [listed(loader), listed(loader)]
        return (
            list(map(len, passes)),
            len(set(map(str, passes))),
            [listed(resumed) for _ in "ab"] == passes[2:],
        )

    assert ranks.run(job) == [([3] * 4, 4, True)] * 2


def test_a_stream_that_goes_on_does_so_after_a_pass_that_was_cut_short():
    loader = train_loader(Stateful(30), 2)
    assert [batch for _ in range(3) for batch in listed(islice(loader, 5))] == listed(
        train_loader(Stateful(30), 2)
    )


@pytest.mark.parametrize(("kind", "orders"), [(Stateful, 3), (Reshuffling, 3), (Bookmarked, 1), (Sticky, 1)])
def test_a_state_from_before_a_pass_holds_where_the_last_one_stopped(kind, orders):
    loader, resumed = train_loader(kind(30), 2), train_loader(kind(30), 2)
    passes = [listed(islice(loader, 3)) for _ in range(2)]
    loader.set_epoch(2)
    resumed.load_state_dict(loader.state_dict())
    passes.append(listed(islice(loader, 3)))
    assert listed(islice(resumed, 3)) == passes[2]
    assert len(set(map(str, passes))) == orders


@pytest.mark.parametrize("kind", [Stateful, Reshuffling, Bookmarked, Sticky])
def test_a_peek_between_passes_or_inside_one_changes_no_batch(kind):
    class Shared(kind):
        """As with a place that is kept in an attribute, only its latest iterator is sound."""

        def __iter__(self):
            self.latest = own = super().__iter__()
            while (value := next(self.latest, None)) is not None:
                yield value if self.latest is own else -1

    loader, reference, seen = train_loader(Shared(12), 2), train_loader(kind(12), 2), []
    for _ in range(3):
        next(iter(loader))
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) % 6 == 3:
                next(iter(loader))
    expected = [batch for _ in range(3) for batch in listed(reference)]
    assert seen == expected
