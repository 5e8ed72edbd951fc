"""Which files are written and kept, and what a failed write leaves."""

import errno
import math
import os
import shutil
import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import local, world
from instep.handlers import (
    BaseSaveHandler,
    Checkpoint,
    DiskSaver,
    TerminateOnNan,
    Validation,
    global_step_from_engine,
)

from checkpoints import counting_job, names_in, steps_in
from helpers import error_of, mine

NAN = math.nan
STEP = Events.ITERATION_COMPLETED


def keep_best(folder, scores, **options):
    """An epoch for each score. Returns last_checkpoint."""
    (trainer, model), evaluator = counting_job(), Engine(lambda engine, batch: None)
    step = global_step_from_engine(trainer)
    checkpoint = Checkpoint({"model": model}, folder, score_name="acc", global_step_transform=step, **options)
    checkpoint.attach(evaluator)

    @evaluator.on(Events.COMPLETED)
    def score():
        evaluator.state.metrics["acc"] = scores[trainer.state.epoch - 1]

    Validation(evaluator, [0]).attach(trainer)
    trainer.run([0], max_epochs=len(scores))
    return checkpoint.last_checkpoint


def keep_newest(saver, steps, **options):
    trainer, model = counting_job()
    checkpoint = Checkpoint({"model": model}, saver, **options)
    checkpoint.attach(trainer, event=STEP)
    trainer.run(range(steps))
    return checkpoint.last_checkpoint


def save_twice(folder, fail):
    """The second write calls ``fail`` when it is under way. Returns the error, and last_checkpoint."""

    class Trap:
        def __reduce__(self):
            fail()

    class Saver(DiskSaver):
        def __call__(self, checkpoint, filename, metadata=None):
            trap = {"trap": Trap()} if filename == "model_2.pt" else {}
            super().__call__({**checkpoint, **trap}, filename, metadata)

    trainer, model = counting_job()
    checkpoint = Checkpoint({"model": model}, Saver(folder))
    trainer.add_event_handler(STEP, checkpoint)
    return error_of(trainer.run, range(2)), checkpoint.last_checkpoint


def test_a_nan_score_is_never_kept(ranks, tmp_path):
    with pytest.warns(UserWarning, match="the score is NaN"):
        paths = ranks.run(keep_best, tmp_path, [NAN, 0.5, 0.9, 0.7])
    assert paths == [tmp_path / "model_3_acc=0.9000.pt"] * ranks.size
    assert names_in(tmp_path) == ["model_3_acc=0.9000.pt"]
    assert steps_in(paths[0]) == 3


@pytest.mark.ranks(min_size=2)
def test_ranks_with_different_scores_agree_on_a_file_that_exists(ranks, tmp_path):
    def job():
        path = keep_best(tmp_path, mine([[0.9, 0.8], [0.5, 0.8]], [0.7, 0.8]))
        return path.name, path.exists()

    with pytest.warns(UserWarning, match="different scores"):
        assert ranks.run(job) == [("model_2_acc=0.8000.pt", True)] * ranks.size


def test_a_failed_write_is_an_error_on_all_ranks_and_loses_nothing(ranks, tmp_path):
    def fill_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    results = ranks.run(lambda: (*save_twice(tmp_path, fill_disk), world().all_reduce(1)))
    assert results[0][0].startswith("OSError")
    for error, path, ranks_in_step in results:
        assert "No space left on device" in error
        assert (path, ranks_in_step) == (tmp_path / "model_1.pt", ranks.size)
    assert names_in(tmp_path) == ["model_1.pt"]
    assert steps_in(tmp_path / "model_1.pt") == 1


@pytest.mark.ranks(min_size=2)
def test_no_file_changes_if_another_rank_cannot_give_its_state(ranks, tmp_path):
    class Fragile:
        def state_dict(self):
            return {"value": 1 / (1 - world().rank)}

    errors = ranks.run(lambda: error_of(Checkpoint({"x": Fragile()}, tmp_path), counting_job()[0]))
    assert all("ZeroDivisionError" in error for error in errors)
    assert names_in(tmp_path) == []


@pytest.mark.ranks(backends=["gloo"], max_size=1)
def test_a_killed_writer_loses_nothing_and_its_leftover_is_removed(ranks, tmp_path):
    def job():
        if (child := os.fork()) == 0:
            try:
                save_twice(tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL))
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert ranks.run(job) == [-signal.SIGKILL]
    leftover, survivor = names_in(tmp_path)
    assert (survivor, steps_in(tmp_path / survivor)) == ("model_1.pt", 1)

    (tmp_path / "notes.tmp").touch()
    keep_newest(tmp_path, 1, filename_prefix="other")
    assert leftover in names_in(tmp_path)
    keep_newest(tmp_path, 2)
    assert names_in(tmp_path) == ["model_2.pt", "notes.tmp", "other_model_1.pt"]


@pytest.mark.parametrize("stops", [True, False])
def test_nan_weights_never_replace_the_last_good_file(ranks, tmp_path, stops):
    """One rank's loss is NaN at step 2. Either that stops the run, or it spreads to the weights."""

    def job():
        trainer, model = counting_job()
        checkpoint = Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True)
        trainer.add_event_handler(STEP, checkpoint)
        if stops:
            TerminateOnNan().attach(trainer)
        else:
            trainer.add_event_handler(STEP(once=2), lambda: model.steps.mul_(NAN))
        trainer.run([1, NAN if world().rank == world().size - 1 else 0.9, 0.8])
        return trainer.state.iteration, checkpoint.last_checkpoint.name

    with nullcontext() if stops else pytest.warns(UserWarning, match=r"NaN in \['model'\]\['steps'\]"):
        assert ranks.run(job) == [(2 if stops else 3, "checkpoint_1.pt")] * ranks.size
    assert names_in(tmp_path) == ["checkpoint_1.pt"]
    assert steps_in(tmp_path / "checkpoint_1.pt") == 1


def test_the_best_are_remembered_across_restarts(ranks, tmp_path):
    def job():
        return [
            keep_best(tmp_path, scores, n_saved=2, mode="min").name
            for scores in ([0.1, 0.5], [0.6, 0.3, 0.4])
        ]

    assert ranks.run(job) == [["model_1_acc=0.1000.pt"] * 2] * ranks.size
    assert names_in(tmp_path) == ["model_1_acc=0.1000.pt", "model_2_acc=0.3000.pt"]


def test_a_save_handler_of_ones_own_runs_on_the_chosen_rank_and_saves_before_it_removes(ranks):
    class Recorder(BaseSaveHandler):
        def __init__(self):
            self.calls = []

        def __call__(self, checkpoint, filename, metadata=None):
            self.calls.append((filename, checkpoint["steps"].device.type, metadata))

        def remove(self, filename):
            self.calls.append(filename)

    def job():
        return keep_newest(recorder := Recorder(), 2, save_on_rank=world().size - 1), recorder.calls

    first, second = (
        (f"model_{step}.pt", "cpu", {"basename": "model", "score_name": None, "priority": step})
        for step in (1, 2)
    )
    *others, writer = ranks.run(job)
    assert writer == ("model_2.pt", [first, second, "model_1.pt"])
    assert others == [("model_2.pt", [])] * (ranks.size - 1)


@pytest.mark.ranks(min_size=2)
def test_a_local_checkpoint_needs_no_other_rank(ranks, tmp_path):
    ranks.run(lambda: world().rank == 1 and keep_newest(tmp_path, 2, group=local()))
    assert names_in(tmp_path) == ["model_2.pt"]


def test_an_evaluator_that_is_run_by_hand_saves_at_the_trainers_step(tmp_path):
    (trainer, model), evaluator = counting_job(), Engine(lambda engine, batch: None)
    Checkpoint({"model": model}, tmp_path, n_saved=None).attach(evaluator)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0], max_epochs=2))
    trainer.run(range(3), max_epochs=2)
    assert names_in(tmp_path) == ["model_3.pt", "model_6.pt"]


def test_it_removes_only_its_own_files(tmp_path):
    keep_newest(tmp_path, 1, n_saved=None)
    shutil.copy(keep_best(tmp_path, [0.1]), tmp_path / "model_9_acc=0.1000.pt")
    torch.save({}, tmp_path / "model_0.pt")
    trainer, model = counting_job()
    Checkpoint({"model": model}, tmp_path).attach(trainer, event=STEP(every=2))
    trainer.run(range(4))
    keep_best(tmp_path, [0.2])
    kept = ["model_0.pt", "model_1.pt", "model_1_acc=0.2000.pt", "model_4.pt", "model_9_acc=0.1000.pt"]
    assert names_in(tmp_path) == kept


def test_a_fresh_run_does_not_eat_one_that_got_further(tmp_path):
    keep_newest(tmp_path, 5)
    with pytest.raises(ValueError, match=r"at step 1, but .* has model_5\.pt .* resume=True"):
        keep_newest(tmp_path, 2)
    keep_newest(DiskSaver(tmp_path, require_empty=False), 2)
    assert names_in(tmp_path) == ["model_2.pt", "model_5.pt"]


def test_a_damaged_file_holds_no_place_among_the_best(tmp_path):
    best = keep_best(tmp_path, [0.9])
    best.write_bytes(best.read_bytes().replace(b"steps", b"stops"))
    with pytest.warns(UserWarning, match="is damaged"):
        assert keep_best(tmp_path, [0.2]).name == "model_1_acc=0.2000.pt"


def test_a_worse_score_never_overwrites_a_better_file_of_the_same_name(tmp_path):
    assert steps_in(keep_best(tmp_path, [0.5, 0.9, 0.7], n_saved=2, filename_pattern="best.pt")) == 2


def test_a_file_is_synced_before_it_is_named_and_named_before_the_old_one_goes(tmp_path):
    keep_newest(tmp_path, 1)
    trainer, model = counting_job()
    trainer.state.iteration = 2
    listings = []
    with mock.patch("os.fsync", lambda _: listings.append([name[-3:] for name in names_in(tmp_path)])):
        Checkpoint({"model": model}, tmp_path)(trainer)
    assert listings == [["tmp", ".pt"], [".pt", ".pt"]]
    assert names_in(tmp_path) == ["model_2.pt"]


def test_an_old_file_that_cannot_be_removed_is_only_a_warning(tmp_path):
    with (
        mock.patch.object(DiskSaver, "remove", side_effect=PermissionError("read-only")),
        pytest.warns(UserWarning, match=r"could not remove model_1\.pt"),
    ):
        assert keep_newest(tmp_path, 2).name == "model_2.pt"
