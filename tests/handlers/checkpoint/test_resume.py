"""Where a resumed run goes on, and from which file."""

import json
import shutil
import zipfile
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import BasicTimeProfiler, HandlersTimeProfiler
from torch import nn

from instep.distributed import launch, train_loader, world
from instep.handlers import Checkpoint, EarlyStopping, Validation, global_step_from_engine
from instep.metrics import Average, Metric

from checkpoints import counting_job, names_in, preempt, steps_in
from helpers import error_of

STEP, EPOCH = Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED


def run(folder, data=range(5), *, stop_at=None, event=EPOCH, n_saved=1, prepare=None, **limits):
    trainer, model = counting_job()
    checkpoint = Checkpoint({"trainer": trainer, "model": model}, folder, n_saved=n_saved, resume=True)
    checkpoint.attach(trainer, event=event)
    trainer.epochs, trainer.model = [], model
    trainer.add_event_handler(EPOCH, lambda: trainer.epochs.append(trainer.state.epoch))
    if stop_at is not None:
        preempt(trainer, stop_at)
    if prepare is not None:
        prepare(trainer)
    trainer.run(data, **limits)
    return trainer


def samples(folder, stop_at=None):
    loader = train_loader(torch.arange(30), 6)
    return run(folder, loader, stop_at=stop_at and STEP(once=stop_at), max_epochs=2).seen


def global_batches(by_rank):
    return [sorted(chain(*shares)) for shares in zip(*by_rank, strict=True)]


def test_it_goes_on_with_the_next_batch(ranks, tmp_path):
    def job():
        return run(tmp_path, stop_at=STEP(once=2)).seen, run(tmp_path).seen

    assert ranks.run(job) == [([0, 1], [2, 3, 4])] * ranks.size


def test_a_finished_run_does_no_steps_unless_it_is_given_more_epochs(ranks, tmp_path):
    def job():
        runs = [run(tmp_path, event=STEP(every=4), max_epochs=epochs) for epochs in (2, 2, 1, 3)]
        return [(len(each.seen), each.epochs, each.model.steps.item()) for each in runs]

    assert ranks.run(job) == [[(10, [1, 2], 10), (0, [], 10), (0, [], 10), (5, [3], 15)]] * ranks.size
    assert names_in(tmp_path) == ["checkpoint_15.pt"]


def test_another_world_size_and_backend_sees_each_sample_once(ranks, tmp_path):
    """These ranks go on from two threads, and one process goes on from them."""
    whole = global_batches([samples(tmp_path / "whole")])
    first = launch(samples, tmp_path / "parts", 2, backend="threads", nprocs=2)
    second = ranks.run(samples, tmp_path / "parts", 7)
    third = [samples(tmp_path / "parts")]
    assert global_batches(first) + global_batches(second) + global_batches(third) == whole
    assert sorted(sample for batch in whole[:5] for sample in batch) == list(range(30))


def test_a_damaged_file_is_passed_over_with_a_warning(ranks, tmp_path):
    run(tmp_path, n_saved=2, max_epochs=2)
    newest, weight = tmp_path / "checkpoint_10.pt", torch.tensor(10.0).numpy().tobytes()
    newest.write_bytes(newest.read_bytes().replace(weight, torch.tensor(99.0).numpy().tobytes(), 1))
    assert steps_in(newest) == 99

    with pytest.warns(UserWarning, match=r"checkpoint_10\.pt is damaged"):
        assert ranks.run(lambda: run(tmp_path, n_saved=2, max_epochs=2).epochs) == [[2]] * ranks.size
    assert all(ranks.warnings)
    assert steps_in(newest) == 10


@pytest.mark.ranks(min_size=2)
def test_only_the_writer_needs_the_folder(ranks, tmp_path):
    def job():
        folder = tmp_path / f"disk{world().rank}"
        return run(folder, stop_at=STEP(once=2)).seen, run(folder).model.steps.item()

    assert ranks.run(job) == [([0, 1], 5)] * ranks.size
    assert names_in(tmp_path) == ["disk0"]


def test_an_early_stopped_run_does_no_more_steps(ranks, tmp_path):
    """The count of bad epochs outlasts a restart, though EarlyStopping is not in to_save."""

    def stop_early(trainer):
        evaluator = Engine(lambda engine, batch: None)
        EarlyStopping(2, lambda _: 0.5).attach(evaluator)
        Validation(evaluator, [0]).attach(trainer)

    def job():
        stops = (EPOCH(once=2), None, None)
        runs = [run(tmp_path, stop_at=stop, prepare=stop_early, max_epochs=9) for stop in stops]
        return [(each.epochs, each.state.epoch, each.state.stop_reason.handler) for each in runs]

    expected = [([1, 2], 2, "Preemption"), ([3], 3, "EarlyStopping"), ([], 3, "EarlyStopping")]
    assert ranks.run(job) == [expected] * ranks.size


@pytest.mark.parametrize("event", [EPOCH, STEP, Events.EPOCH_STARTED, Events.ITERATION_STARTED], ids=str)
@pytest.mark.parametrize(
    "stop_at",
    [
        *(STEP(once=step) for step in (1, 3, 4, 6)),
        EPOCH(once=1),
        Events.STARTED,
        Events.EPOCH_STARTED(once=2),
        Events.ITERATION_STARTED(once=5),
        Events.GET_BATCH_COMPLETED(once=4),
    ],
)
def test_no_step_or_epoch_is_lost_or_repeated_wherever_it_stops(tmp_path, stop_at, event):
    def go(folder, stop_at=None):
        return run(
            tmp_path / folder, train_loader(torch.arange(6), 2), stop_at=stop_at, event=event, max_epochs=2
        )

    whole, first, second = go("whole"), go("parts", stop_at), go("parts")
    assert first.seen + second.seen == whole.seen
    assert first.epochs + second.epochs == [1, 2]
    assert second.model.steps == second.state.iteration == 6


class Unsized:
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize(
    ("data", "limits"),
    [
        (lambda: range(3), {"max_iters": 5}),
        (lambda: range(5), {"max_epochs": 3, "epoch_length": 2}),
        (lambda: train_loader(torch.arange(3), 1), {"max_epochs": 3, "epoch_length": 2}),
        (Unsized, {"max_epochs": 2}),
        (lambda: None, {"max_epochs": 2, "epoch_length": 3}),
    ],
)
def test_other_kinds_of_data_and_limits(tmp_path, data, limits, step):
    whole = run(tmp_path / "whole", data(), **limits)
    parts = [
        run(tmp_path / "parts", data(), stop_at=stop, **limits) for stop in (STEP(once=step), None, None)
    ]
    assert (parts[0].seen + parts[1].seen, parts[2].seen) == (whole.seen, [])
    assert parts[0].epochs + parts[1].epochs + parts[2].epochs == whole.epochs


def test_a_crash_on_an_epochs_last_step_keeps_its_end(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, event=STEP, prepare=lambda trainer: trainer.add_event_handler(EPOCH, lambda: 1 / 0))
    resumed = run(tmp_path, event=STEP, prepare=lambda trainer: Average().attach(trainer, "never_saved"))
    assert (resumed.seen, resumed.epochs, resumed.state.output) == ([], [1], 4)


def test_what_epoch_started_does_is_not_done_twice(tmp_path):
    def go(stop_at):
        trainer, optimizer = Engine(lambda engine, batch: batch), torch.optim.SGD([torch.zeros(1)], lr=1.0)
        mean = Average()
        Checkpoint({"trainer": trainer, "optimizer": optimizer, "mean": mean}, tmp_path, resume=True)
        mean.attach(trainer, "mean")

        @trainer.on(Events.EPOCH_STARTED)
        def halve():
            optimizer.param_groups[0]["lr"] /= 2

        preempt(trainer, STEP(once=stop_at))
        trainer.run([1.0, 2.0, 6.0], max_epochs=2)
        return optimizer.param_groups[0]["lr"], trainer.state.metrics.get("mean")

    assert [go(2), go(4), go(9)] == [(0.5, None), (0.25, 3.0), (0.25, 3.0)]


def test_epochs_stay_whole_when_their_length_changes(tmp_path):
    run(tmp_path, range(4), max_epochs=1)
    longer = run(tmp_path, range(8), stop_at=STEP(once=20), max_epochs=3)
    assert longer.seen == [*range(8), *range(4)]
    with pytest.warns(UserWarning, match="An epoch had 8 steps and now has 2"):
        assert run(tmp_path, range(2), max_epochs=4).seen == [1, 0, 1]


def test_a_changed_loader_is_refused_and_the_file_stays(tmp_path):
    run(tmp_path, train_loader(torch.arange(6), 2, seed=0))
    error = error_of(lambda: run(tmp_path, train_loader(torch.arange(6), 2, seed=1), max_epochs=2))
    assert error == "ValueError: The saved loader had seed=0, but this one has 1"
    assert names_in(tmp_path) == ["checkpoint_3.pt"]


def test_an_object_that_the_file_lacks_is_named(tmp_path):
    run(tmp_path)
    trainer, model = counting_job()
    Checkpoint({"trainer": trainer, "model": model, "ema": nn.Linear(1, 1)}, tmp_path, resume=True)
    with pytest.raises(ValueError, match=r"nothing at \['ema'\].*'trainer', 'model'"):
        trainer.run([0])
    assert model.steps == 0


@pytest.mark.parametrize("length", [0, 100, -30])
def test_it_starts_afresh_if_the_only_file_is_cut_short(tmp_path, length):
    run(tmp_path)
    path = tmp_path / "checkpoint_5.pt"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.warns(UserWarning, match="is damaged"):
        assert len(run(tmp_path).seen) == 5


def test_ranked_files_resume_too(tmp_path):
    def go(stop_at):
        (trainer, model), evaluator = counting_job(), Engine(lambda engine, batch: None)
        to_save = {"trainer": trainer, "model": model}
        Checkpoint(to_save, tmp_path, "", lambda _: -abs(trainer.state.epoch - 2), resume=True).attach(
            evaluator
        )
        Validation(evaluator, [0]).attach(trainer)
        trainer.add_event_handler(EPOCH, lambda: model.steps.add_(100))
        trainer.add_event_handler(STEP(once=stop_at), lambda: 1 / 0 if stop_at == 5 else trainer.terminate())
        error_of(trainer.run, range(2), 4)
        return model.steps.item(), names_in(tmp_path)

    assert go(5) == (205, ["checkpoint_0.pt"])
    assert go(7) == (307, ["checkpoint_0.pt", "checkpoint_last_7.pt"])
    assert go(9) == (408, ["checkpoint_0.pt", "checkpoint_last_8.pt"])


@pytest.mark.parametrize("stop_at", [2, 3])
def test_saving_again_at_a_stop_leaves_one_file_that_resumes(tmp_path, stop_at):
    trainer, model = counting_job()
    step = global_step_from_engine(trainer)
    checkpoint = Checkpoint(
        {"trainer": trainer, "model": model}, tmp_path, n_saved=None, global_step_transform=step
    )
    trainer.add_event_handler(STEP(every=3), checkpoint)
    trainer.add_event_handler(Events.TERMINATE, checkpoint)
    preempt(trainer, STEP(once=stop_at))
    trainer.run(range(5))
    assert names_in(tmp_path) == [f"checkpoint_{stop_at}.pt"]
    assert trainer.seen + run(tmp_path).seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("profiler", [BasicTimeProfiler, HandlersTimeProfiler])
def test_it_resumes_beside_a_profiler_that_puts_itself_first(tmp_path, profiler):
    profilers = [profiler(), profiler()]
    first = run(tmp_path, stop_at=STEP(once=2), prepare=profilers[0].attach)
    second = run(tmp_path, prepare=profilers[1].attach)
    assert (first.seen, second.seen, second.model.steps) == ([0, 1], [2, 3, 4], 5)


def test_a_file_of_version_1_resumes(tmp_path):
    """It was written by ``samples(folder, stop_at=2)`` in one process, and must never be made anew."""
    shutil.copy(Path(__file__).with_name("version_1.pt"), tmp_path / "checkpoint_2.pt")
    assert samples(tmp_path) == samples(tmp_path / "whole")[2:]
    assert steps_in(tmp_path / "checkpoint_10.pt") == 10
    assert not (tmp_path / "checkpoint_2.pt").exists()


def test_a_file_of_a_later_version_is_an_error(tmp_path):
    torch.save({}, tmp_path / "checkpoint_2.pt")
    with zipfile.ZipFile(tmp_path / "checkpoint_2.pt", "a") as archive:
        archive.writestr("checkpoint_2/instep/label.json", json.dumps({"version": 3}))
    with pytest.raises(ValueError, match=r"format version 3\. Upgrade instep"):
        run(tmp_path)


@pytest.mark.parametrize("kept", [np.zeros(2), Path("log")], ids=["would not load", "cannot be sent"])
def test_a_metric_whose_state_cannot_be_saved_warns_and_the_run_still_resumes(ranks, tmp_path, kept):
    class Keeping(Metric):
        _state_dict_all_req_keys = ("kept",)

        def reset(self):
            self.kept = kept

        def update(self, output):
            pass

        def compute(self):
            return 0

    def train(max_epochs):
        trainer, model = counting_job()
        Keeping().attach(trainer, "zero")
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(trainer)
        trainer.run(range(2), max_epochs=max_epochs)
        return len(trainer.seen), model.steps.item()

    with pytest.warns(UserWarning, match="Keeping 1 is not saved, and will start afresh"):
        assert ranks.run(lambda: (train(1), train(2))) == [((2, 2), (2, 4))] * ranks.size
