"""Folders that move, cannot be written, have odd names, or serve two jobs."""

import json
import os
import resource
import shutil
import signal
import time
import warnings
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import world
from instep.handlers import Checkpoint, DiskSaver, ModelCheckpoint, Preemption, Validation
from instep.handlers.checkpoint.stores import zip_format
from instep.handlers.checkpoint.stores.disk import DiskStore

from checkpoints import counting_job, names_in, preempt, steps_in
from helpers import error_of

STEP = Events.ITERATION_COMPLETED


def resuming(folder, event=STEP, **options):
    trainer, model = counting_job()
    trainer.model = model
    trainer.checkpoint = Checkpoint({"trainer": trainer, "model": model}, folder, resume=True, **options)
    trainer.checkpoint.attach(trainer, event=event)
    return trainer


@contextmanager
def warnings_caught():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (texts := [])
    texts += [str(each.message) for each in caught]


@contextmanager
def no_room():
    """Unlike permissions, this limit holds for root too."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("saver", [str, DiskSaver])
def test_a_relative_folder_stays_one_series_after_chdir(ranks, tmp_path, monkeypatch, saver):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)

    def move():
        world().barrier()
        os.chdir(tmp_path / "elsewhere")

    def job():
        trainer, paths = resuming(saver("run")), []
        trainer.add_event_handler(Events.ITERATION_STARTED(once=2), move)
        trainer.on(Checkpoint.SAVED_CHECKPOINT)(lambda: paths.append(trainer.checkpoint.last_checkpoint))
        trainer.run(range(2))
        return paths[:2]

    assert ranks.run(job) == [[Path("run/checkpoint_1.pt"), tmp_path / "run/checkpoint_2.pt"]] * ranks.size
    assert (names_in(tmp_path / "run"), names_in(tmp_path / "elsewhere")) == (["checkpoint_2.pt"], [])


def through_an_evaluator(trainer, checkpoint):
    evaluator = Engine(lambda engine, batch: None)
    Validation(evaluator, [0]).attach(trainer)
    checkpoint.attach(evaluator)


ATTACHMENTS = {
    "attach": lambda trainer, checkpoint: checkpoint.attach(trainer),
    "add_event_handler": lambda trainer, checkpoint: trainer.add_event_handler(Events.COMPLETED, checkpoint),
    "Preemption": lambda trainer, checkpoint: Preemption(checkpoint).attach(trainer),
    "Validation": through_an_evaluator,
}


@pytest.mark.parametrize("attachment", ATTACHMENTS)
def test_a_folder_that_cannot_be_written_is_an_error_before_the_first_step(ranks, tmp_path, attachment):
    def job():
        (trainer, model), folder = counting_job(), tmp_path / "run"
        to_save = {"model": model} | ({"trainer": trainer} if attachment == "add_event_handler" else {})
        ATTACHMENTS[attachment](trainer, Checkpoint(to_save, folder))
        if world().rank == 0:
            folder.rmdir()
            folder.touch()
        return error_of(trainer.run, range(3)), trainer.seen

    for error, seen in ranks.run(job):
        assert f"Checkpoint cannot write to {tmp_path / 'run'}" in error
        assert seen == []


def test_a_full_disk_stops_a_resumed_run_at_once_unless_it_has_finished(tmp_path):
    resuming(tmp_path).run(range(2))
    finished, longer = resuming(tmp_path), resuming(tmp_path)
    with no_room():
        errors = error_of(finished.run, range(2)), error_of(longer.run, range(2), 2)
    assert (errors[0], finished.model.steps) == (None, 2)
    assert "File too large. Make that folder writable" in errors[1]
    assert (longer.seen, names_in(tmp_path)) == ([], ["checkpoint_2.pt"])


def test_one_that_may_never_hear_of_the_start_warns_when_it_is_built(tmp_path):
    with pytest.warns(UserWarning, match="cannot write to"), no_room():
        ModelCheckpoint(tmp_path)


@pytest.mark.ranks(min_size=2)
def test_the_other_ranks_may_be_unable_to_write(ranks, tmp_path):
    (tmp_path / "file").touch()

    def job():
        trainer, model = counting_job()
        folder = tmp_path / ("run" if world().rank == 1 else "file/run")
        Checkpoint({"model": model}, folder, save_on_rank=1).attach(trainer)
        trainer.run(range(2))

    ranks.run(job)
    assert names_in(tmp_path / "run") == ["model_2.pt"]
    assert ranks.warnings == [[]] * ranks.size


def test_names_that_are_not_utf_8_resume(ranks, tmp_path):
    name = os.fsdecode(b"caf\xe9")

    def job():
        first, second = (resuming(tmp_path / name, filename_prefix=name) for _ in range(2))
        preempt(first, STEP(once=2))
        first.run(range(4))
        second.run(range(4))
        Checkpoint.load_objects({"model": first.model}, second.checkpoint.last_checkpoint)
        idle, model = counting_job()
        fresh = Checkpoint({"trainer": idle, "model": model}, tmp_path / name, name)
        return second.seen, first.model.steps.item(), "from another" in error_of(fresh, idle)

    assert ranks.run(job) == [([2, 3], 4, True)] * ranks.size
    assert ranks.warnings == [[]] * ranks.size


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_sparse_buffer_is_saved_and_each_rank_gets_its_own_back(ranks, tmp_path, layout):
    def run(value):
        trainer, model = counting_job()
        # Dense, it would take 4 TB.
        graph = torch.sparse_coo_tensor([[5], [7]], [value], (10**6, 10**6), check_invariants=True)
        model.register_buffer("graph", graph if layout == "coo" else graph.to_sparse_csr())
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(trainer)
        trainer.run(range(2))
        return model.graph.to_sparse_coo().coalesce().values().tolist(), trainer.seen

    results = ranks.run(lambda: (run(1.0 + world().rank), run(0.5))[1])
    assert results == [([1.0 + rank], []) for rank in range(ranks.size)]


def test_nan_in_a_sparse_buffer_is_found(tmp_path):
    trainer, model = counting_job()
    model.register_buffer("graph", torch.tensor([0, torch.nan]).to_sparse())
    with pytest.warns(UserWarning, match=r"NaN in \['model'\]\['graph'\]"):
        Checkpoint({"model": model}, tmp_path)(trainer)


@pytest.mark.filterwarnings("ignore:Another job")
def test_two_jobs_in_one_series_are_both_told_and_both_go_on(ranks, tmp_path):
    def job():
        first, second = resuming(tmp_path), resuming(tmp_path)
        first.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: second.run(range(4)))
        first.run(range(4))
        return first.seen, second.seen

    assert ranks.run(job) == [([0, 1, 2, 3], [2, 3])] * ranks.size
    at_the_start, *later = ranks.warnings[0]
    assert f"still running writes {tmp_path}/checkpoint_{{global_step}}.pt" in at_the_start
    assert [text.startswith("Another job has written") for text in later] == [True]
    assert ranks.warnings[1:] == [later] * (ranks.size - 1)


@pytest.mark.parametrize("options", [{}, {"filename_pattern": "last.pt"}, {"score_function": lambda _: 1}])
def test_twin_jobs_notice_each_other_by_their_files_alone(tmp_path, options):
    jobs = [counting_job() for _ in range(2)]
    savers = [Checkpoint({"model": model}, tmp_path, greater_or_equal=True, **options) for _, model in jobs]
    told = []
    for index in (0, 1, 0, 1):
        with warnings_caught() as texts:
            savers[index](jobs[index][0])
        told.append(any("Another job has written" in text for text in texts))
    assert told == [False, False, True, True]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_restart_another_series_and_a_second_handler_of_the_job_are_no_other_job(tmp_path):
    crashed, restarted, other = (
        resuming(tmp_path),
        resuming(tmp_path),
        resuming(tmp_path, filename_prefix="b"),
    )
    crashed.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: 1 / 0)
    assert "ZeroDivisionError" in error_of(crashed.run, range(6))
    restarted.add_event_handler(STEP(once=3), lambda: other.run(range(2)))
    Checkpoint(restarted.checkpoint.to_save, tmp_path, n_saved=None).attach(restarted, event=STEP(every=2))
    restarted.run(range(6))
    assert restarted.seen == [1, 2, 3, 4, 5]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_worker_that_outlives_the_run_is_no_other_job(tmp_path):
    (is_up, say_up), children = os.pipe(), []

    def fork():
        if (child := os.fork()) == 0:
            os.write(say_up, b"1")
            time.sleep(60)
            os._exit(0)
        children.append(child)
        os.read(is_up, 1)

    first, second = resuming(tmp_path), resuming(tmp_path)
    first.add_event_handler(STEP(once=1), fork)
    try:
        first.run(range(2))
        second.run(range(2), max_epochs=2)
    finally:
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)
    assert second.model.steps == 4


@pytest.mark.filterwarnings("ignore:Another job")
@pytest.mark.parametrize(("module", "name"), [(zip_format, "write"), (os, "replace")])
def test_a_job_that_starts_leaves_the_file_that_another_is_writing(tmp_path, module, name):
    original, second = getattr(module, name), resuming(tmp_path)

    def interrupted(*arguments):
        with mock.patch.object(module, name, original):
            second.run(range(1))
        original(*arguments)

    with mock.patch.object(module, name, interrupted):
        resuming(tmp_path, STEP(once=2)).run(range(2))
    assert steps_in(tmp_path / "checkpoint_2.pt") == 2


@pytest.mark.parametrize("moment", ["verify", "load"])
def test_a_restart_takes_the_newer_file_if_another_job_replaces_the_one_it_found(tmp_path, moment):
    resuming(tmp_path / "run").run(range(4), max_epochs=1)
    resuming(tmp_path / "ahead").run(range(4), max_epochs=2)
    original = getattr(DiskStore, moment)

    def replaced_first(store, filename, *arguments):
        if filename == "checkpoint_4.pt":
            shutil.copy(tmp_path / "ahead/checkpoint_8.pt", tmp_path / "run")
            store.locate(filename).unlink()
        return original(store, filename, *arguments)

    with mock.patch.object(DiskStore, moment, replaced_first):
        (trainer := resuming(tmp_path / "run")).run(range(4), max_epochs=3)
    assert (len(trainer.seen), trainer.model.steps) == (4, 12)


def test_a_new_file_has_version_2(tmp_path):
    resuming(tmp_path).run([0])
    with zipfile.ZipFile(tmp_path / "checkpoint_1.pt") as archive:
        assert json.loads(archive.read("archive/instep/label.json"))["version"] == 2
