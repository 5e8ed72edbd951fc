"""The folder of a sharded checkpoint is whole or absent, whatever goes wrong."""

import errno
import json
import os
import pickle
import shutil
import threading
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
import torch
from ignite.engine import Events

from instep.distributed import world
from instep.handlers import Checkpoint, DiskSaver
from instep.handlers.checkpoint.stores.folders.local import LocalFolder
from instep.handlers.checkpoint.stores.sharded import index

from checkpoints import counting_job, names_in
from helpers import error_of
from meshes import nested, network
from s3_fixtures import s3_server, working_s3  # noqa: F401
from sharded_jobs import run, state_on_resuming, training, unsharded

on_two = pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
in_both_ways = pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
VERSION_1 = Path(__file__).with_name("sharded_version_1")


def count_to(folder, epochs, **options):
    """Returns the steps that it did, and those that the model has had in all."""
    trainer, model = counting_job()
    Checkpoint({"trainer": trainer, "model": model}, folder, resume=True, sharded=True, **options).attach(
        trainer
    )
    trainer.run(range(2), max_epochs=epochs)
    return len(trainer.seen), int(model.steps)


def tree_of(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def before_each_change(act):
    def watched(method):
        return lambda *arguments: (act(*arguments), method(*arguments))[1]

    with ExitStack() as stack:
        for name in ("writing", "rename", "remove", "remove_if_empty"):
            stack.enter_context(mock.patch.object(LocalFolder, name, watched(getattr(LocalFolder, name))))
        yield


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [None, "last.pt"])
@pytest.mark.parametrize("atomic", [True, False])
def test_a_death_between_any_two_changes_leaves_one_whole_save(tmp_path, pattern, atomic):
    def resume(folder, epochs):
        return count_to(DiskSaver(folder, atomic, require_empty=False), epochs, filename_pattern=pattern)

    resume(folder := tmp_path / "run", 1)
    remains, numbers, outcomes = [], count(), []
    with before_each_change(
        lambda *_: remains.append(shutil.copytree(folder, tmp_path / str(next(numbers))))
    ):
        resume(folder, 2)
    for each in remains:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            outcomes.append(resume(each, 3))
        assert names_in(each) == [pattern or "checkpoint_6.pt"]
        assert len(tree_of(each)) == 1 + 3
    assert set(outcomes) == {(4, 6), (2, 6)} and outcomes == sorted(outcomes, reverse=True)


@pytest.mark.slow
@on_two
@in_both_ways
@pytest.mark.parametrize("pattern", [None, "last.pt"])
@pytest.mark.parametrize(("rank", "ending"), [(1, ".distcp"), (0, ".distcp"), (1, ".json"), (0, "instep.pt")])
def test_a_failed_write_raises_on_all_and_loses_nothing(ranks, tmp_path, background, pattern, rank, ending):
    def job():
        job = training(tmp_path, background=background, filename_pattern=pattern)

        def refuse(folder, name="", *_):
            if job.seen and world().rank == rank and name.endswith(ending) and not refused:
                refused.append(name)
                raise OSError(errno.ENOSPC, "No room")

        refused = []
        with before_each_change(refuse):
            return error_of(run, job), job.trainer.state.iteration

    ranks.run(lambda: run(training(tmp_path, filename_pattern=pattern), stop_at=1))
    before = tree_of(tmp_path)
    errors, steps = zip(*ranks.run(job), strict=True)
    assert all("No room" in error for error in errors) and len(set(steps)) == 1
    assert tree_of(tmp_path) == before


@on_two
@in_both_ways
def test_nan_in_one_ranks_shard_is_never_saved(ranks, tmp_path, background):
    def job():
        job = training(tmp_path, background=background)

        @job.trainer.on(Events.ITERATION_COMPLETED(once=4))
        def spoil():
            job.model[0].bias.data.to_local()[: world().rank] = torch.nan

        run(job, stop_at=4)

    ranks.run(job)
    assert "checkpoint_4.pt: there is NaN in ['model']['0.bias']" in str(ranks.warnings[0])
    assert names_in(tmp_path) == ["checkpoint_2.pt"]


@on_two
def test_the_writer_does_not_wait_for_a_part_that_has_nan(ranks, tmp_path):
    def job():
        (model := nested(network()))[0].bias.data.to_local()[: world().rank] = torch.nan
        Checkpoint({"model": model}, tmp_path, background=True)(counting_job()[0])
        threads = [each for each in threading.enumerate() if each.name == "instep-checkpoint"]
        return [each.join(20) or each.is_alive() for each in threads]

    assert not any(map(any, ranks.run(job)))
    assert names_in(tmp_path) == []


def test_a_torn_index_does_not_block_the_resume(tmp_path):
    def resume(folder, epochs):
        return count_to(DiskSaver(folder, atomic=False, require_empty=False), epochs)

    def copy_at_the_commit(folder, name="", *_):
        if (folder.place.name, name) == ("checkpoint_4.pt", "instep.pt"):
            shutil.copytree(tmp_path / "run", killed)

    resume(tmp_path / "run", 1)
    killed = tmp_path / "killed"
    with before_each_change(copy_at_the_commit):
        resume(tmp_path / "run", 2)
    (killed / "checkpoint_4.pt/instep.pt").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="is damaged"):
        assert resume(killed, 2) == (2, 4)


def test_what_a_link_leads_to_is_never_changed(tmp_path):
    for name in ("checkpoint_2.pt", "last.pt"):
        pattern = None if name != "last.pt" else name
        count_to(old := tmp_path / f"old {name}", 1, filename_pattern=pattern)
        (new := tmp_path / f"new {name}").mkdir()
        (new / name).symlink_to(old / name)
        before, error = tree_of(old), error_of(partial(count_to, new, 2, filename_pattern=pattern))
        assert "is a link" in error if pattern else (error, names_in(new)) == (None, ["checkpoint_4.pt"])
        assert tree_of(old) == before


def test_a_state_that_would_not_load_does_not_stop_the_next_run(tmp_path):
    for score in (2, 1):
        trainer, model = counting_job()
        model.state_dict = lambda: {"rate": np.float64(1)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            Checkpoint({"model": model}, tmp_path, score_function=lambda _, s=score: s, sharded=True)(trainer)
    assert names_in(tmp_path) == ["model_2.pt"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"token") if path.name == "instep.pt" else len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@on_two
@pytest.mark.parametrize("spoil", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("file", ["*-0.distcp", "*-1.distcp", ".metadata", "instep.pt"])
def test_damage_to_any_file_is_found(ranks, tmp_path, file, spoil):
    ranks.run(lambda: run(training(tmp_path, n_saved=2), stop_at=4))
    (path,) = (tmp_path / "checkpoint_4.pt").glob(file)
    spoil(path)
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        Checkpoint.load_objects(training(tmp_path, unsharded).objects, path.parent)

    def job():
        run(job := training(tmp_path, n_saved=2))
        return len(job.seen)

    assert ranks.run(job) == [4, 4]
    assert f"{path} is damaged" in str(ranks.warnings[0])


@on_two
def test_a_part_of_another_save_is_damage(ranks, tmp_path):
    ranks.run(lambda: run(training(tmp_path, n_saved=2), stop_at=4))
    old, new = (next(folder.glob("*-1.distcp")) for folder in sorted(tmp_path.iterdir()))
    shutil.copy(old, new)
    with pytest.raises(ValueError, match="its checksum is wrong"):
        Checkpoint.load_objects(training(tmp_path, unsharded).objects, new.parent)


def test_only_its_own_files_are_removed(tmp_path):
    count_to(tmp_path, 1)
    shutil.copytree(tmp_path / "checkpoint_2.pt", tmp_path / "checkpoint_1.pt")
    (tmp_path / "checkpoint_2.pt/notes.txt").write_text("mine")
    (tmp_path / "checkpoint_0.pt").mkdir()
    (tmp_path / "checkpoint_0.pt/__0_0.distcp").write_text("torch's")
    assert count_to(tmp_path, 2) == (2, 4)
    assert names_in(tmp_path) == [f"checkpoint_{step}.pt" for step in (0, 1, 2, 4)]
    assert [len(names_in(folder)) for folder in sorted(tmp_path.iterdir())] == [1, 3, 1, 3]


@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_file_and_a_folder_never_replace_each_other(tmp_path, is_sharded):
    def save(sharded):
        trainer, model = counting_job()
        Checkpoint({"model": model}, tmp_path, filename_pattern="last.pt", sharded=sharded)(trainer)

    save(not is_sharded)
    before = tree_of(tmp_path)
    with pytest.raises(FileExistsError, match="cannot replace it in one step"):
        save(is_sharded)
    assert tree_of(tmp_path) == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("file", ["instep.pt", ".metadata", "a block"])
def test_opening_runs_no_code(tmp_path, file):
    trainer, model = counting_job()
    trap, save_block = Trap(tmp_path / "sprung"), torch.save
    if file == "instep.pt":
        model.state_dict = lambda: {"steps": trap}
    # Each is written with the right checksum.
    planting = {
        ".metadata": mock.patch.object(index, "stock_metadata", lambda entries: pickle.dumps(trap)),
        "a block": mock.patch("torch.save", lambda block, file: save_block(trap, file)),
    }
    with planting.get(file, ExitStack()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Checkpoint({"model": model}, tmp_path, sharded=True)(trainer)
    error = error_of(Checkpoint.load_objects, {"model": counting_job()[1]}, tmp_path / "model_0.pt")
    assert error is None if file == ".metadata" else error.startswith("UnpicklingError")
    assert not trap.path.exists()


@pytest.mark.ranks(min_size=2)
def test_ranks_that_do_not_share_the_folder_are_told_before_the_first_step(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        Checkpoint({"model": model}, tmp_path / str(world().rank == 1), sharded=True).attach(trainer)
        return error_of(trainer.run, [0]), trainer.seen

    for error, seen in ranks.run(job):
        assert f"{tmp_path / 'False'} is not the one on rank 1" in error and seen == []
    assert names_in(tmp_path / "False") == []


@on_two
def test_so_they_are_for_a_sharded_model_and_for_a_resume(ranks, tmp_path):
    def job():
        return error_of(run, job := training(tmp_path / str(world().rank))), job.seen

    for _ in ("afresh", "resumed"):
        assert [("is not the one on rank 1" in error, seen) for error, seen in ranks.run(job)] == [
            (True, [])
        ] * 2
        ranks.run(lambda: run(training(tmp_path / "0"), stop_at=1))


@pytest.mark.slow
@on_two
@in_both_ways
@pytest.mark.parametrize("pattern", [None, "last.pt"])
def test_on_s3_a_failed_part_leaves_the_last_checkpoint(ranks, s3, background, pattern):
    url = f"{s3.new_bucket()}/run"

    def job(act, *arguments):
        s3.connect()
        return act(training(url, background=background, filename_pattern=pattern), *arguments)

    saved = ranks.run(job, run, 1)
    # The first is that of the check that the folder is shared.
    s3.fail("PUT", "-1.distcp", after=1, times=1)
    assert all("The test broke it" in error for error in ranks.run(job, lambda job: error_of(run, job)))
    assert ranks.run(job, state_on_resuming) == saved
    stored = [name.split("/", 2)[2] for name in fsspec.filesystem("s3", use_listings_cache=False).find(url)]
    assert [name.partition("/")[0] for name in stored] == [pattern or "checkpoint_6.pt"] * 4


@on_two
def test_a_folder_of_version_1_resumes(ranks, tmp_path):
    """2 ranks wrote it by ``run(training(folder, accumulation=3), stop_at=4)``. It is never made anew."""
    shutil.copytree(VERSION_1 / "checkpoint_4.pt", tmp_path / "checkpoint_4.pt")

    def job():
        job, gradients = training(tmp_path, accumulation=3), []
        job.trainer.on(Checkpoint.RESUMED)(
            lambda: gradients.append(job.model[2].bias.grad.full_tensor().tolist())
        )
        return {"state": state_on_resuming(job), "gradient": gradients[0], "steps left": len(job.seen)}

    assert ranks.run(job) == [json.loads((VERSION_1 / "expected.json").read_text())] * 2
    assert names_in(tmp_path) == ["checkpoint_6.pt"]


def test_a_folder_of_a_later_version_is_an_error(tmp_path):
    with mock.patch.object(index, "VERSION", 2):
        count_to(tmp_path, 1)
    with pytest.raises(ValueError, match=r"format version 2\. Upgrade instep"):
        count_to(tmp_path, 2)
