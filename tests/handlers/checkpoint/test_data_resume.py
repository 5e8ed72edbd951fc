"""The trainer's data goes on with the batch after the last, or the resume says why it cannot."""

import itertools
import random
from contextlib import nullcontext
from fractions import Fraction

import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, Dataset

from instep.distributed import train_loader, world
from instep.handlers import Checkpoint, Validation

from checkpoints import preempt
from data_sources import SHARDS, SOURCES, Buffered, Counting, Stateful
from helpers import forked

# torchdata calls a function that torch has deprecated.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:'set_vital' is deprecated")


def run(folder, build, stop=None, *, prepare=None, saves_data=False, draws=False, **limits):
    """The batches of one run. With ``draws``, each comes with a number from the default generator."""
    torch.manual_seed(0 if not (folder.exists() and any(folder.iterdir())) else 99)
    data, seen = build(), []
    trainer = Engine(
        lambda _, batch: seen.append((torch.as_tensor(batch).tolist(), draws and torch.rand(()).item()))
    )
    if prepare is not None:
        prepare(trainer, data)
    objects = {"trainer": trainer, "data": data} if saves_data else {"trainer": trainer}
    Checkpoint(objects, folder, resume=True).attach(trainer)
    if stop is not None:
        preempt(trainer, Events.ITERATION_COMPLETED(once=stop) if isinstance(stop, int) else stop)
    trainer.run(data, **{"max_epochs": 3} | limits)
    # Left to the garbage collector, torch waits 5 s for each persistent worker.
    if isinstance(data, DataLoader) and data.persistent_workers:
        data._iterator._shutdown_workers()
    return seen


def differing_stops(folder, build, stops, **options):
    """The stops after which a resumed run does not get the undisturbed batches."""
    whole = run(folder / "whole", build, **options)
    assert len(whole) >= 6
    resumed = [
        run(folder / str(index), build, stop, **options) + run(folder / str(index), build, **options)
        for index, stop in enumerate(stops)
    ]
    return [str(stop) for stop, batches in zip(stops, resumed, strict=True) if batches != whole]


def loader_of(source):
    if source in SHARDS:
        rank, size = world().rank, world().size
        return train_loader(SHARDS[source](100 * rank, 130 * rank + 9), 2 * size, sharded=True)
    data, options = SOURCES[source](23)
    return train_loader(data, 5, **options)


@pytest.mark.slow
@pytest.mark.parametrize("source", [*SOURCES, *SHARDS])
def test_train_loader_resumes_on_every_rank(ranks, tmp_path, source):
    assert ranks.run(differing_stops, tmp_path, lambda: loader_of(source), [4, 6]) == [[]] * ranks.size


@pytest.mark.slow
@pytest.mark.parametrize("source", [*SOURCES, *SHARDS])
@pytest.mark.parametrize("options", [{}, {"epoch_length": 3}, {"saves_data": True}], ids=str)
def test_train_loader_resumes_from_every_point(tmp_path, source, options):
    stops = [*range(1, 9), *(Events.EPOCH_COMPLETED(once=n) for n in (1, 2)), Events.EPOCH_STARTED(once=2)]
    stops += [Events.ITERATION_STARTED(once=n) for n in (1, 5, 6)]
    assert differing_stops(tmp_path, lambda: loader_of(source), stops, **options) == []


def test_a_sharded_stream_resumes_from_inside_its_read_ahead(ranks, tmp_path):
    def build():
        rank, size = world().rank, world().size
        return train_loader(Stateful(100 * rank, 105 * rank + 40), size, sharded=True)

    assert ranks.run(differing_stops, tmp_path, build, [21, 59]) == [[]] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_seeds_that_differ_by_rank_are_told_and_resume(ranks, tmp_path):
    with pytest.warns(UserWarning, match="the seed of train_loader"):
        results = ranks.run(
            differing_stops, tmp_path, lambda: train_loader(range(20), 5, 42 + world().rank), [6]
        )
    assert results == [[]] * ranks.size


@pytest.mark.slow
@pytest.mark.parametrize("source", ["shuffle", "buckets"])
@pytest.mark.parametrize("saves_data", [False, True])
def test_a_validation_on_the_trainers_own_loader(ranks, tmp_path, source, saves_data):
    def prepare(trainer, loader):
        event = Events.ITERATION_COMPLETED(every=3)
        Validation(Engine(lambda engine, batch: None), loader, event=event).attach(trainer)

    def job():
        return differing_stops(
            tmp_path, lambda: loader_of(source), [3, 7], prepare=prepare, saves_data=saves_data
        )

    with pytest.warns(UserWarning, match="train_loader drops"):
        assert ranks.run(job) == [[]] * ranks.size


@pytest.mark.parametrize("source", ["shuffle", "buckets", "stream"])
def test_a_handler_that_sets_the_epoch_or_ends_one_early(tmp_path, source):
    def prepare(trainer, loader):
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: loader.set_epoch(trainer.state.epoch - 1))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=5), trainer.terminate_epoch)

    stops = [1, 3, 4, 6, 7, Events.EPOCH_COMPLETED(once=1), Events.EPOCH_COMPLETED(once=2)]
    assert differing_stops(tmp_path, lambda: loader_of(source), stops, prepare=prepare, epoch_length=3) == []


@pytest.mark.parametrize("event", [Events.EPOCH_STARTED, Events.EPOCH_COMPLETED])
def test_a_sampler_epoch_that_is_set_on_a_live_iterator(tmp_path, event):
    def prepare(trainer, loader):
        @trainer.on(event)
        def begin_another_pass():
            trainer.set_data(loader)
            loader.sampler.set_epoch(10 * trainer.state.epoch)

    stops = [1, 3, 4, Events.EPOCH_STARTED(once=2), Events.EPOCH_COMPLETED(once=1)]
    assert differing_stops(tmp_path, lambda: train_loader(range(9), 3), stops, prepare=prepare) == []


def test_loaders_that_take_turns_each_keep_their_epoch(tmp_path):
    def prepare(trainer, first):
        turns = [train_loader(range(10, 16), 3, seed=1), first]
        trainer.add_event_handler(
            Events.EPOCH_STARTED, lambda: trainer.set_data(turns[trainer.state.epoch % 2])
        )

    stops = [*range(1, 10), *(Events.EPOCH_COMPLETED(once=n) for n in range(1, 5))]
    assert (
        differing_stops(tmp_path, lambda: train_loader(range(6), 3), stops, prepare=prepare, max_epochs=5)
        == []
    )


def test_a_swap_that_the_resumed_run_misses_is_told(tmp_path):
    def prepare(trainer, _):
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: trainer.set_data([7, 8, 9]))

    run(tmp_path, lambda: [1, 2, 3], 2, prepare=prepare)
    with pytest.warns(UserWarning, match="had changed its data with set_data"):
        run(tmp_path, lambda: [1, 2, 3], prepare=prepare)


def test_a_stream_state_that_cannot_be_stored_is_skipped_to(tmp_path):
    class Odd(Stateful):
        def state_dict(self):
            return {**super().state_dict(), "odd": Fraction(1, 3)}

    with pytest.warns(UserWarning, match="read it again from its start.*fractions.Fraction"):
        assert differing_stops(tmp_path, lambda: train_loader(Odd(12), 2), [3], max_epochs=1) == []


def test_a_plain_stream_that_outlasts_an_epoch(ranks, tmp_path):
    def job():
        def build():
            return DataLoader(Counting(100 * world().rank, 1000), None)

        run(tmp_path, build, 6, epoch_length=4)
        return [batch for batch, _ in run(tmp_path, build, epoch_length=4)]

    assert ranks.run(job) == [list(range(100 * rank + 6, 100 * rank + 12)) for rank in range(ranks.size)]


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(())


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: DataLoader(Noisy(), 2, shuffle=True), {}),
        (lambda: DataLoader(Noisy(), 2, shuffle=True), {"epoch_length": 3}),
        (lambda: DataLoader(Noisy(), 2, shuffle=True, **forked(1)), {}),
        (lambda: DataLoader(range(8), 2, **forked(1, persistent_workers=True)), {}),
        (lambda: DataLoader(Counting(8), 2), {}),
        (lambda: DataLoader(Counting(8), 2), {"epoch_length": 3}),
        (lambda: list(range(5)), {"epoch_length": 3}),
    ],
)
def test_a_plain_loader_that_follows_the_generators_resumes_exactly(tmp_path, build, options):
    stops = [2, 4, 6, 8, Events.EPOCH_COMPLETED(once=1), Events.EPOCH_COMPLETED(once=2)]
    assert differing_stops(tmp_path, build, stops, draws=True, **options) == []


class Shuffling(Counting):
    def __iter__(self):
        return iter(random.SystemRandom().sample(self.values, len(self.values)))


@pytest.mark.parametrize(
    ("build", "stop", "cause"),
    [
        (
            lambda: DataLoader(range(999), 9, sampler=Shuffling(999)),
            2,
            "does not begin with",
        ),
        (lambda: DataLoader(range(8), 2, True, generator=torch.Generator()), 6, "does not begin with"),
        (
            lambda: DataLoader(range(8), 2, True, generator=torch.Generator()),
            4,
            "shuffles with starts afresh",
        ),
        (lambda: DataLoader(Noisy(), 2, **forked(1, persistent_workers=True)), 4, "persistent workers"),
        (lambda: DataLoader(Buffered(20), 2), 3, "draws from the same generators as the step"),
        (itertools.count, 6, "an iterator that outlasts an epoch is not wound forward"),
    ],
)
def test_a_plain_loader_that_cannot_resume_exactly_is_told(tmp_path, build, stop, cause):
    run(tmp_path, build, stop, epoch_length=4)
    with pytest.warns(UserWarning, match=f"cannot resume exactly, since .*{cause}.*train_loader"):
        run(tmp_path, build, epoch_length=4)


def hugging_face_stream(folder):
    import datasets

    folder.mkdir(exist_ok=True)
    files = [folder / f"{part}.txt" for part in range(2)]
    for part, file in enumerate(files):
        if not file.exists():
            file.write_text("\n".join(str(20 * part + line) for line in range(12)))
    return datasets.IterableDataset.from_text(list(map(str, files)), cache_dir=str(folder / "cache"))


def numbers(samples):
    return [int(sample["text"]) for sample in samples]


@pytest.mark.slow
@pytest.mark.ranks(backends=["gloo"], max_size=2)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_hugging_face_stream_resumes_without_being_read_again(ranks, tmp_path, sharded):
    hugging_face_stream(tmp_path / "text")

    def job():
        from datasets.distributed import split_dataset_by_node

        reads = []

        def build():
            stream = hugging_face_stream(tmp_path / "text")
            stream = split_dataset_by_node(stream, world().rank, world().size) if sharded else stream
            stream = stream.map(lambda sample: reads.append(sample) or sample)
            return train_loader(stream, 4, sharded=sharded, collate_fn=numbers)

        differing = differing_stops(tmp_path, build, [2, 6, 10])
        run(tmp_path / "counted", build, 4, max_epochs=1)
        reads.clear()
        run(tmp_path / "counted", build, max_epochs=1)
        return differing, len(reads)

    assert ranks.run(job) == [([], 8 // ranks.size if sharded else 8)] * ranks.size


def test_a_hugging_face_shuffle_buffer_is_filled_again_with_a_warning(tmp_path):
    def build():
        return train_loader(
            hugging_face_stream(tmp_path / "text").shuffle(0, buffer_size=8), 2, collate_fn=numbers
        )

    with pytest.warns(UserWarning, match="shuffle buffer. To resume exactly, train_loader reads its first"):
        assert differing_stops(tmp_path, build, [2, 11, 12, 15]) == []


@pytest.mark.slow
@pytest.mark.ranks(backends=["gloo"], max_size=2)
@pytest.mark.parametrize("form", ["bare", "in to_save", "in train_loader"])
@pytest.mark.parametrize("data", [Counting, range])
def test_torchdatas_loader_resumes(ranks, tmp_path, form, data):
    def build():
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader = StatefulDataLoader(
            data(100 * world().rank, 100 * world().rank + 8), 2, shuffle=data is range
        )
        return train_loader(loader, sharded=True) if form == "in train_loader" else loader

    def job():
        stops = [2, 4, 6, Events.EPOCH_COMPLETED(once=1), Events.EPOCH_COMPLETED(once=2)]
        return differing_stops(tmp_path, build, stops, saves_data=form == "in to_save", draws=True)

    assert ranks.run(job) == [[]] * ranks.size


@pytest.mark.slow
@pytest.mark.parametrize("source", ["stateful stream", "bookmarked stream"])
@pytest.mark.parametrize("how", ["ends epochs early", "validates", "peeks"])
def test_a_stream_with_a_state_resumes_among_other_passes(tmp_path, source, how):
    def prepare(trainer, loader):
        event = Events.ITERATION_COMPLETED(every=3) | Events.EPOCH_COMPLETED
        if how == "validates":
            Validation(Engine(lambda engine, batch: None), loader, event=event).attach(trainer)
        elif how == "peeks":
            trainer.add_event_handler(event, lambda: next(iter(loader)))
        else:
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), lambda: trainer.terminate_epoch())

    stops = [*range(1, 9), *(Events.EPOCH_COMPLETED(once=n) for n in (1, 2))]
    with pytest.warns(UserWarning, match="train_loader drops") if how == "validates" else nullcontext():
        differing = differing_stops(
            tmp_path, lambda: loader_of(source), stops, prepare=prepare, epoch_length=4
        )
    assert differing == []


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_torchdatas_loader_shuffles_anew_on_the_rank_that_has_more(ranks, tmp_path):
    def build():
        from torchdata.stateful_dataloader import StatefulDataLoader

        part = range(100 * world().rank, 104 * world().rank + 6)
        return train_loader(StatefulDataLoader(part, 2, shuffle=True), sharded=True)

    def job():
        stops = [3, 4, 6, Events.EPOCH_COMPLETED(once=1), Events.EPOCH_COMPLETED(once=2)]
        seen = run(tmp_path / "orders", build)
        return differing_stops(tmp_path, build, stops), len({str(seen[at : at + 3]) for at in (0, 3, 6)})

    assert ranks.run(job) == [([], 3)] * 2
