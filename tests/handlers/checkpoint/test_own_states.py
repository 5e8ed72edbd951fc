"""States in to_save that differ by rank."""

import logging
from pathlib import PurePosixPath

import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import IterableDataset

from instep.distributed import launch, train_loader, world
from instep.handlers import Checkpoint, EarlyStopping
from instep.metrics import Average

from checkpoints import counting_job, names_in, preempt

STEP = Events.ITERATION_COMPLETED


class Stream(IterableDataset):
    """Counts from 1 on rank 0, from 101 on rank 1, and so on. Its state is not all of the wire's kinds."""

    def __init__(self):
        self.last = 100 * world().rank

    def __iter__(self):
        while True:
            self.last += 1
            yield self.last

    def state_dict(self):
        return {"last": self.last, "kinds": [{1, 2}, torch.float32, b"bytes", torch.ones(2)]}

    def load_state_dict(self, state):
        self.last = state["last"]


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def read(folder, stop_at=9, make=Stream):
    (trainer, _), loader = counting_job(), make()
    Checkpoint({"trainer": trainer, "loader": loader}, folder, resume=True)
    preempt(trainer, STEP(once=stop_at))
    trainer.run(loader, epoch_length=4)
    return trainer.seen


def hold(folder, each, step=lambda engine, batch: None, **options):
    trainer = Engine(step)
    Checkpoint({"trainer": trainer, "held": [each]}, folder, resume=True, **options)
    trainer.run([0])
    return each


def test_each_ranks_loader_goes_on_where_it_was(ranks, tmp_path):
    expected = [([start + 1, start + 2], [start + 3, start + 4]) for start in range(0, 100 * ranks.size, 100)]
    assert ranks.run(lambda: (read(tmp_path, 2), read(tmp_path))) == expected
    assert ranks.warnings == [[]] * ranks.size
    assert torch.load(tmp_path / "checkpoint_4.pt", weights_only=True)["loader"]["last"] == 4


@pytest.mark.ranks(backends=["gloo"], max_size=2)
@pytest.mark.parametrize("is_stream", [True, False])
def test_torchdatas_loader_and_the_draws_beside_it(ranks, tmp_path, is_stream):
    def run(folder, stop_at):
        from torchdata.stateful_dataloader import StatefulDataLoader

        torch.manual_seed(world().rank)
        data = Stream() if is_stream else [100 * world().rank + index for index in range(1, 4)]
        loader, seen = StatefulDataLoader(data), []
        trainer = Engine(lambda engine, batch: seen.append((batch.item(), torch.rand(()).item())))
        Checkpoint({"trainer": trainer, "loader": loader}, tmp_path / folder, resume=True)
        preempt(trainer, stop_at)
        trainer.run(loader, max_epochs=3, epoch_length=3)
        return seen

    def job():
        stops = STEP(once=2), Events.EPOCH_COMPLETED(once=1), STEP(once=6), STEP(once=99)
        return run("whole", stops[-1]), [each for stop in stops for each in run("parts", stop)]

    for rank, (whole, parts) in enumerate(ranks.run(job)):
        assert parts == whole
        assert [batch for batch, _ in whole[:3]] == [100 * rank + 1, 100 * rank + 2, 100 * rank + 3]


@pytest.mark.ranks(min_size=2)
def test_trained_weights_that_differed_by_rank_are_reported_at_the_resume(ranks, tmp_path):
    def run():
        trainer, models = Engine(lambda engine, batch: None), {}
        for name in ("alike", "own", "average"):
            models[name] = nn.Linear(1, 1, bias=False)
            nn.init.constant_(models[name].weight, name != "alike" and world().rank)
        optimizer = torch.optim.SGD([models["alike"].weight, models["own"].weight])
        Checkpoint({"trainer": trainer, "optimizer": optimizer, **models}, tmp_path, resume=True)
        trainer.run([0])

    ranks.run(run)
    assert ranks.warnings == [[]] * ranks.size
    with pytest.warns(UserWarning, match=r"weights of to_save\['own'\] differed between the ranks"):
        ranks.run(run)


def test_user_keys_and_extra_states_are_each_ranks_own_and_parameters_the_writers(ranks, tmp_path):
    class Model(nn.Linear):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    def run(value):
        trainer, model = Engine(lambda engine, batch: None), Model(1, 1)
        trainer.state_dict_user_keys.append("tokens")
        trainer.state.tokens = model.note = value
        nn.init.constant_(model.bias, value)
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True, save_on_rank=world().size - 1)
        trainer.run([0])
        return trainer.state.tokens, model.note, model.bias.item()

    results = ranks.run(lambda: [run(world().rank), run(-1)][1])
    assert results == [(rank, rank, ranks.size - 1) for rank in range(ranks.size)]


def test_what_a_repeated_handler_appends_is_undone(tmp_path):
    def run(stop_at):
        trainer, epochs = Engine(lambda engine, batch: None), Holder([])
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: epochs.value.append(trainer.state.epoch))
        Checkpoint({"trainer": trainer, "epochs": epochs}, tmp_path, resume=True)
        preempt(trainer, STEP(once=stop_at))
        trainer.run(range(2), max_epochs=2)
        return epochs.value

    assert [run(1), run(9)] == [[1], [1, 2]]


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("saved_size", [1, 4])
def test_on_another_world_size_a_loader_is_not_given_the_writers_place(ranks, tmp_path, saved_size):
    launch(read, tmp_path, 2, backend="threads", nprocs=saved_size)
    with pytest.warns(UserWarning, match=rf"world size of {saved_size}.*to_save\['loader'\] is not restored"):
        seen = ranks.run(read, tmp_path)
    assert [[batch // 100 for batch in own] for own in seen] == [[rank] * 2 for rank in range(ranks.size)]


def test_on_another_world_size_other_objects_are_the_writers(ranks, tmp_path):
    launch(lambda: hold(tmp_path / "own", Holder(10 + world().rank)).value, backend="threads", nprocs=4)
    launch(lambda: hold(tmp_path / "alike", Holder(10)).value, backend="threads", nprocs=4)
    with pytest.warns(UserWarning, match=r"every rank gets the writer's state of to_save\['held'\]\[0\]"):
        assert ranks.run(lambda: hold(tmp_path / "own", Holder(0)).value) == [10] * ranks.size
    assert ranks.run(lambda: hold(tmp_path / "alike", Holder(0)).value) == [10] * ranks.size
    assert ranks.warnings == [[]] * ranks.size


def test_states_that_are_alike_load_at_any_world_size_without_a_word(ranks, tmp_path):
    def run(stop_at):
        (trainer, model), loader = counting_job(), train_loader(torch.arange(24.0), 6)
        optimizer = torch.optim.SGD(model.parameters())
        to_save = {
            "trainer": trainer,
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
            "stopper": EarlyStopping(2, "mean"),
            "loader": loader,
            "mean": Average(lambda batch: batch[:, None]),
        }
        to_save["mean"].attach(trainer, "mean")
        Checkpoint(to_save, tmp_path, resume=True)
        preempt(trainer, STEP(once=stop_at))
        return trainer.run(loader).metrics.get("mean")

    launch(run, 2, backend="threads", nprocs=4)
    assert [float(mean) for mean in ranks.run(run, 9)] == [11.5] * ranks.size
    assert ranks.warnings == [[]] * ranks.size


def test_on_another_world_size_the_log_names_buffers_that_differed(tmp_path, caplog):
    def run():
        norm = nn.BatchNorm1d(1)
        norm.running_mean += 10 + world().rank
        return hold(tmp_path, norm).running_mean.item()

    launch(run, backend="threads", nprocs=2)
    with caplog.at_level(logging.WARNING, "instep"):
        assert run() == 10
    assert "held.0.running_mean" in caplog.text


@pytest.mark.ranks(min_size=2)
def test_nan_in_one_ranks_own_state_is_not_saved(ranks, tmp_path):
    with pytest.warns(UserWarning, match=r"NaN in \['held'\]\[0\]\['value'\] on rank 1"):
        ranks.run(lambda: hold(tmp_path, Holder(torch.tensor(torch.nan if world().rank == 1 else 0))).value)
    assert names_in(tmp_path) == []


@pytest.mark.ranks(min_size=2)
def test_one_ranks_state_that_would_not_load_is_reported_when_it_is_saved(ranks, tmp_path):
    with pytest.warns(UserWarning, match=r"will not resume.*PurePosixPath on rank 1"):
        ranks.run(lambda: hold(tmp_path, Holder(PurePosixPath("a") if world().rank == 1 else 0)).value)
