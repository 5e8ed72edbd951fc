"""TensorBoard behind a URL, and with DTensors."""

import re
import secrets
import shutil
import threading
import time
import warnings
from contextlib import nullcontext
from unittest import mock

import fsspec
import pytest
import torch
from ignite.engine import Engine, Events

from instep.common import remote_files
from instep.distributed import world
from instep.handlers import TensorBoard, Validation
from instep.handlers.tensorboard import event_pieces, run_log

from event_files import event_files, scalars, steps, steps_in_the_default_loader, steps_on_the_server
from s3_fixtures import s3_server, working_s3  # noqa: F401

STEP = Events.ITERATION_COMPLETED


@pytest.fixture
def url():
    return f"memory://{secrets.token_hex(4)}/logs"


@pytest.fixture
def quick_pieces(monkeypatch):
    monkeypatch.setattr(event_pieces, "_SECONDS_PER_PIECE", 0.05)


def logged_trainer(url, offset=0.0):
    trainer = Engine(lambda engine, batch: offset + engine.state.iteration)
    TensorBoard(url).attach(trainer)
    return trainer


def names_at(url):
    return sorted(remote_files.entries(url))


def downloaded(url, folder):
    system, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    for name in names_at(url):
        system.get_file(f"{path}/{name}", folder / name)
    return folder


def wait_until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def test_a_short_job_that_validates_at_each_step_uploads_one_piece(ranks, url, tmp_path):
    def job():
        trainer, evaluator = logged_trainer(url), Engine(lambda engine, batch: None)
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.state.metrics.update(score=1))
        Validation(evaluator, [0], event=STEP).attach(trainer)
        TensorBoard(url).attach(evaluator)
        trainer.run(range(3))
        if world().rank == 0:
            downloaded(url, tmp_path)

    ranks.run(job)
    assert len(event_files(tmp_path)) == 1
    assert steps(tmp_path) == {"train/loss": [1, 2, 3], "validation/score": [1, 2, 3]}


def test_pieces_are_written_once_and_every_loader_follows_a_resume(s3, tmp_path, quick_pieces, monkeypatch):
    url = f"{s3.new_bucket()}/logs"
    s3.requests()
    first = logged_trainer(url)
    first.on(STEP)(lambda: wait_until(lambda: len(names_at(url)) >= first.state.iteration - 1))
    first.run(range(3), max_epochs=2)
    monkeypatch.setattr(run_log, "_logs", {})
    second = logged_trainer(url, offset=100.0)
    second.load_state_dict({"iteration": 3, "epoch_length": 1, "max_epochs": 5})
    second.run([0])

    writes = [target for method, target, _ in s3.requests() if method not in ("GET", "HEAD")]
    assert len(writes) == len(set(writes)) == len(names_at(url)) >= 6
    expected = {"train/loss": [1, 2, 3, 4, 5]}
    assert [value for _, value in scalars(downloaded(url, tmp_path))["train/loss"]] == [1, 2, 3, 104, 105]
    assert steps_on_the_server(tmp_path) == expected
    assert steps_in_the_default_loader(tmp_path, lambda found: found == expected) == expected


def test_two_spellings_of_one_url_share_a_log(url, tmp_path):
    trainer, evaluator = logged_trainer(url), Engine(lambda engine, batch: None)
    evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.state.metrics.update(score=1))
    Validation(evaluator, [0]).attach(trainer)
    TensorBoard(f"{url}/").attach(evaluator)
    trainer.run([0], max_epochs=2)
    assert steps(downloaded(url, tmp_path)) == {"train/loss": [1, 2], "validation/score": [1, 2]}


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_resumed_run_is_told_of_the_events_that_a_kill_lost(url, monkeypatch, recwarn, is_killed):
    with (
        mock.patch.object(event_pieces.EventPieces, "finish", event_pieces.EventPieces._flush)
        if is_killed
        else nullcontext()
    ):
        logged_trainer(url).run(range(3))
    monkeypatch.setattr(run_log, "_logs", {})
    (resumed := logged_trainer(url)).load_state_dict({"iteration": 8, "epoch_length": 1, "max_epochs": 9})
    resumed.run([0])
    assert ["ends at step 3, and this run goes on from step 9" in str(each.message) for each in recwarn] == [
        True
    ] * is_killed


def test_the_last_piece_goes_up_after_an_exception(url, tmp_path):
    trainer = logged_trainer(url)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.run(range(5))
    assert steps(downloaded(url, tmp_path)) == {"train/loss": [1, 2]}


def test_an_evaluator_uploads_for_itself_if_its_trainer_is_not_logged(url, tmp_path):
    evaluator = Engine(lambda engine, batch: None)
    evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.state.metrics.update(score=1))
    TensorBoard(url).attach(evaluator)
    trainer = Engine(lambda engine, batch: None)
    Validation(evaluator, [0]).attach(trainer)
    trainer.run([0], max_epochs=2)
    assert steps(downloaded(url, tmp_path)) == {"validation/score": [1, 2]}


def test_many_events_go_up_before_their_time(url, tmp_path, monkeypatch):
    monkeypatch.setattr(event_pieces, "_MOST_BYTES_HELD", 200)
    logged_trainer(url).run(range(20))
    assert 2 < len(names_at(url)) < 10
    assert steps(downloaded(url, tmp_path)) == {"train/loss": list(range(1, 21))}


def test_a_slow_upload_holds_up_no_step(url, tmp_path, quick_pieces):
    is_uploading, may_finish, make_folder = threading.Event(), threading.Event(), remote_files.make_folder

    def slow(url):
        is_uploading.set()
        assert may_finish.wait(30)
        make_folder(url)

    trainer = logged_trainer(url)
    trainer.add_event_handler(STEP(once=2), lambda: wait_until(is_uploading.is_set))
    trainer.add_event_handler(STEP(once=5), may_finish.set)
    with mock.patch.object(remote_files, "make_folder", slow):
        trainer.run(range(5))
    assert steps(downloaded(url, tmp_path)) == {"train/loss": [1, 2, 3, 4, 5]}


def test_events_outlast_a_failure_of_the_store(s3, tmp_path, quick_pieces):
    url = f"{s3.new_bucket()}/logs"
    trainer, tries = logged_trainer(url), []

    @trainer.on(STEP(once=2))
    def wait_for_two_tries():
        wait_until(lambda: tries.extend(each for each in s3.requests() if each[0] == "PUT") or len(tries) > 1)

    trainer.add_event_handler(STEP(once=4), s3.recover)
    s3.requests()
    s3.fail("PUT")
    with pytest.warns(UserWarning, match="kept for the next try") as caught:
        trainer.run(range(5))
    assert len([each for each in caught if "TensorBoard" in str(each.message)]) == 1
    assert steps(downloaded(url, tmp_path)) == {"train/loss": [1, 2, 3, 4, 5]}


def test_events_that_never_go_up_are_left_on_the_machine(s3):
    url = f"{s3.new_bucket()}/logs".replace("://", "://KEY:open/sesame@")
    s3.fail("PUT")
    with pytest.warns(UserWarning, match=r"could not upload its last events to s3://\*\*\*@") as caught:
        logged_trainer(url).run(range(3))
    text = " ".join(str(each.message) for each in caught)
    folder = re.search(r"They are in (\S+)", text)[1]
    found = steps(folder)
    shutil.rmtree(folder)
    assert (found, "sesame" in text) == ({"train/loss": [1, 2, 3]}, False)


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_a_replicated_dtensor_is_logged_and_any_other_is_left_out(ranks, tmp_path):
    def job():
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        loss, partial = (
            DTensor.from_local(torch.tensor(3.0), mesh, [each]) for each in (Replicate(), Partial())
        )
        weight = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        output = {"loss": loss, "partial": partial, "both": [loss, partial], "weight": weight}
        trainer = Engine(lambda engine, batch: output)
        TensorBoard(tmp_path, output_transform=lambda output: output).attach(trainer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.run([0])
        return re.findall(r"leaves out (\S+): rank 0 holds", " ".join(str(each.message) for each in caught))

    assert ranks.run(job) == [["train/partial", "train/both/1", "train/weight"], []]
    assert scalars(tmp_path) == {"train/loss": [(1, 3.0)], "train/both/0": [(1, 3.0)]}
