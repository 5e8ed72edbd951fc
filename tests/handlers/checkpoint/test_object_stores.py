"""Checkpoints behind a URL: S3 against a server on loopback, and memory:// where there is no s3fs."""

import builtins
import errno
import gc
import io
import logging
import re
import secrets
import sys
import traceback
import warnings
from unittest import mock

import fsspec
import pytest
import torch
from ignite.engine import Events

from instep.distributed import world
from instep.handlers import Checkpoint, DiskSaver, ModelCheckpoint
from instep.handlers.checkpoint.stores.folders import folder_at, temporary_name

from checkpoints import counting_job, names_in, steps_in
from helpers import error_of
from s3_fixtures import s3_server, working_s3  # noqa: F401

STEP = Events.ITERATION_COMPLETED
# The other backends' environments have no s3fs.
with_s3fs = pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
TWO_PARTS = 4_500_000


@pytest.fixture(params=["s3", "memory"])
def url(request):
    if request.param == "s3":
        return f"{request.getfixturevalue('s3').new_bucket()}/run"
    return f"memory://{secrets.token_hex(4)}/layers=[64,1]"


def resuming(url, ballast=0, **options):
    trainer, model = counting_job()
    trainer.model = model
    trainer.model.ballast = torch.nn.Parameter(torch.ones(ballast), requires_grad=False)
    trainer.checkpoint = Checkpoint({"trainer": trainer, "model": trainer.model}, url, resume=True, **options)
    trainer.checkpoint.attach(trainer)
    return trainer


def run(trainer, epochs):
    """Returns the steps that it did, and those that the model has had in all."""
    trainer.run(range(2), max_epochs=epochs)
    return len(trainer.seen), int(trainer.model.steps)


def stored(url):
    system, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    return sorted(name.rpartition("/")[2] for name in system.find(path))


def read(url):
    system, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    return system.cat_file(path)


def put(url, data):
    system, path = fsspec.url_to_fs(url)
    system.pipe_file(path, data)


@with_s3fs
def test_ranks_save_to_s3_and_resume_from_it(ranks, s3, tmp_path, monkeypatch):
    url = f"{s3.new_bucket()}/run"
    monkeypatch.chdir(tmp_path)

    def job(epochs):
        s3.connect()
        return run(trainer := resuming(url, n_saved=2), epochs), trainer.checkpoint.last_checkpoint

    assert ranks.run(job, 2) == [((4, 4), f"{url}/checkpoint_4.pt")] * ranks.size
    assert ranks.run(job, 3) == [((2, 6), f"{url}/checkpoint_6.pt")] * ranks.size
    assert (stored(url), names_in(tmp_path)) == (["checkpoint_4.pt", "checkpoint_6.pt"], [])
    assert steps_in(io.BytesIO(read(f"{url}/checkpoint_6.pt"))) == 6


def test_ranks_resume_from_a_store_that_only_the_writer_sees(ranks):
    url = f"memory://{secrets.token_hex(4)}/run"

    def job():
        steps = [run(resuming(url), epochs) for epochs in (2, 3)]
        return steps, world().all_gather(stored(url))[0]

    assert ranks.run(job) == [([(4, 4), (2, 6)], ["checkpoint_6.pt"])] * ranks.size


def test_the_best_are_remembered_and_only_our_files_are_removed(url):
    def train(*scores):
        trainer, model = counting_job()
        best = Checkpoint({"model": model}, url, score_function=lambda engine: engine.state.output, n_saved=2)
        best.attach(trainer, event=STEP)
        trainer.run(scores)
        return best

    torch.save({}, foreign := io.BytesIO())
    put(f"{url}/model_0.pt", foreign.getvalue())
    train(5, 2)
    put(f"{url}/model_1.pt", read(f"{url}/model_2.pt"))
    best = train(3, 7, 4)
    assert stored(url) == ["model_0.pt", "model_1.pt", "model_5.pt", "model_7.pt"]
    assert best.last_checkpoint == f"{url}/model_7.pt"
    Checkpoint.load_objects({"model": (model := counting_job()[1])}, best.last_checkpoint)
    assert model.steps == 2
    best.reload_objects({"model": model}, score=5)
    assert model.steps == 1


def test_one_name_is_overwritten_and_the_new_object_is_read(url):
    assert [run(resuming(url, filename_pattern="last.pt"), each) for each in (1, 3, 4)] == [
        (2, 2),
        (4, 6),
        (2, 8),
    ]
    assert stored(url) == ["last.pt"]


@pytest.mark.parametrize("spoil", [lambda data: data[:-30], lambda data: data.replace(b"\x80?", b"\x81?", 9)])
def test_a_damaged_object_is_passed_over(url, spoil):
    run(resuming(url, ballast=100, n_saved=2), 2)
    put(newest := f"{url}/checkpoint_4.pt", spoil(read(newest)))
    with pytest.raises(ValueError, match="is damaged"):
        Checkpoint.load_objects({"model": resuming(url).model}, newest)
    with pytest.warns(UserWarning, match=re.escape(f"{newest} is damaged")):
        assert run(resuming(url, ballast=100, n_saved=2), 3) == (4, 6)


@pytest.mark.slow
@with_s3fs
@pytest.mark.parametrize(
    ("method", "containing", "after"), [("PUT", "partNumber", 1), ("POST", "uploadId", 0)]
)
def test_a_failure_in_mid_upload_leaves_the_last_checkpoint(ranks, s3, method, containing, after):
    url = f"{(bucket := s3.new_bucket())}/run"

    def job(epochs):
        s3.connect()
        trainer = resuming(url, TWO_PARTS, filename_pattern="last.pt")
        error = error_of(run, trainer, epochs)
        # fsspec completes an upload when its file is collected.
        gc.collect()
        return error, len(trainer.seen)

    assert ranks.run(job, 1) == [(None, 2)] * ranks.size
    before = read(f"{url}/last.pt")
    s3.fail(method, containing, after=after, times=1)
    assert ["The test broke it" in error for error, _ in ranks.run(job, 2)] == [True] * ranks.size
    assert (stored(url), s3.open_uploads(bucket)) == (["last.pt"], [])
    assert read(f"{url}/last.pt") == before
    assert ranks.run(job, 2) == [(None, 2)] * ranks.size


def test_a_file_whose_writer_raises_does_not_appear(url):
    folder = folder_at(url)
    with folder.writing("a") as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), folder.writing("a") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    del file
    gc.collect()
    assert (stored(url), read(f"{url}/a")) == (["a"], b"old")


def test_what_a_killed_writer_left_is_removed(url):
    ours, others = (temporary_name(each, "0") for each in ("checkpoint_{global_step}.pt", "another"))
    for name in (ours, others):
        put(f"{url}/{name}", b"half")
    run(resuming(url), 1)
    assert stored(url) == [others, "checkpoint_2.pt"]


def test_no_failed_request_makes_a_resume_start_afresh_or_report_damage(s3):
    url = f"{s3.new_bucket()}/run"
    run(resuming(url, ballast=200_000), 1)
    trainer = resuming(url, ballast=200_000)
    s3.requests()
    assert run(trainer, 1) == (0, 2)
    outcomes = set()
    for index in range(len(s3.requests())):
        trainer = resuming(url, ballast=200_000)
        s3.fail(after=index, times=1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                outcomes.add(run(trainer, 1))
            except OSError as error:
                # The answer to a HEAD request has no body.
                outcomes.add("The test broke it" in str(error) or "Internal Server Error" in str(error))
        s3.recover()
    assert outcomes - {(0, 2)} == {True}


@with_s3fs
def test_all_ranks_raise_if_the_store_fails_while_the_file_is_sent(ranks, s3):
    url = f"{s3.new_bucket()}/run"

    def job(epochs):
        s3.connect()
        return error_of(run, trainer := resuming(url, TWO_PARTS), epochs), len(trainer.seen)

    ranks.run(job, 1)
    s3.requests()
    assert ranks.run(job, 1) == [(None, 0)] * ranks.size
    reads = [each for each in s3.requests() if each[0] == "GET" and "checkpoint_2.pt" in each[1]]
    s3.fail("GET", "checkpoint_2.pt", after=len(reads) - 2)
    assert [("The test broke it" in error, steps) for error, steps in ranks.run(job, 2)] == [(True, 0)] * 2


def test_a_missing_bucket_is_an_error_before_the_first_step_and_is_not_made(s3):
    trainer = resuming("s3://no-such-bucket/run")
    with pytest.raises(OSError, match=r"cannot write to s3://no-such-bucket/run.*bucket does not exist"):
        run(trainer, 1)
    assert trainer.seen == []


def test_a_missing_driver_gives_the_install_command():
    registry = sys.modules["fsspec.registry"]
    with mock.patch.dict(sys.modules, s3fs=None), mock.patch.dict(registry._registry, clear=True):
        error = error_of(resuming, "s3://bucket/run")
    assert error.endswith("needs s3fs, which is not installed. Run: pip install 'instep[s3]'")


def test_keys_in_an_s3_url_are_used_and_never_shown(s3, caplog):
    url = f"{s3.new_bucket()}/run".replace("://", "://OWN-KEY:open/sesame@")
    caplog.set_level(logging.DEBUG)
    texts = []

    def fails(function, *arguments):
        with pytest.raises((OSError, ValueError)) as caught:
            function(*arguments)
        error = caught.value
        while error is not None:
            texts.extend([repr(error), *traceback.format_exception_only(error)])
            error = error.__cause__ or error.__context__

    s3.requests()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(resuming(url, n_saved=2), 2)
        assert {key for *_, key in s3.requests()} == {"OWN-KEY"}
        with folder_at(url).writing("checkpoint_4.pt") as file:
            file.write(b"damage")
        trainer = resuming(url, n_saved=2)
        assert run(trainer, 1) == (0, 2)
        to_load = {"model": trainer.model}
        fails(Checkpoint.load_objects, to_load, f"{url}/checkpoint_4.pt")
        fails(Checkpoint.load_objects, to_load, f"{url}/missing.pt")
        fails(DiskSaver, url)
        fails(Checkpoint({"trainer": (afresh := counting_job()[0]), **to_load}, url), afresh)
        s3.fail("PUT")
        Checkpoint(to_load, url)
        fails(run, resuming(url), 3)
    saver = trainer.checkpoint.save_handler
    texts += [*(str(each.message) for each in caught), *caplog.messages, repr(saver), repr(vars(saver))]
    text = "\n".join(texts)
    assert "sesame" not in text
    for expected in ("resumes from s3://***@", "passes over it", "cannot write to s3://***@", "from another"):
        assert expected in text


def test_a_signed_query_on_s3_is_refused(s3):
    error = error_of(resuming, f"{s3.new_bucket()}/run?X-Amz-Signature=sesame")
    assert "takes no query" in error and "sesame" not in error


def test_model_checkpoint_takes_a_url_and_refuses_one_that_is_in_use(url):
    trainer, model = counting_job()
    trainer.add_event_handler(STEP, ModelCheckpoint(url), {"model": model})
    trainer.run(range(2))
    assert stored(url) == ["model_2.pt"]
    with pytest.raises(ValueError, match="already has checkpoints"):
        ModelCheckpoint(url)


def test_a_store_that_fails_is_not_taken_for_empty(s3):
    url = s3.new_bucket()
    s3.fail("GET")
    with pytest.raises(OSError, match="The test broke it"):
        DiskSaver(url)


def test_a_file_url_is_a_local_folder(tmp_path):
    run(trainer := resuming(f"file://{tmp_path}"), 1)
    assert trainer.checkpoint.last_checkpoint == tmp_path / "checkpoint_2.pt"
    assert names_in(tmp_path) == ["checkpoint_2.pt"]


def test_a_mount_that_cannot_rename_append_or_read_back(tmp_path):
    real_open, being_written = builtins.open, set()

    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    class OnePass(io.FileIO):
        read = readinto = seek = truncate = refuse

        def close(self):
            being_written.discard(self.name)
            super().close()

    def mounted_open(path, mode="r", *arguments, **options):
        if str(tmp_path) not in str(path) or (mode == "rb" and path not in being_written):
            return real_open(path, mode, *arguments, **options)
        if mode != "wb" or path.exists():
            refuse()
        being_written.add(path)
        return OnePass(path, "w")

    with mock.patch("builtins.open", mounted_open), mock.patch("os.replace", refuse):
        saver = DiskSaver(tmp_path, atomic=False)
        assert [run(resuming(saver), epochs) for epochs in (2, 3)] == [(4, 4), (2, 6)]
    assert names_in(tmp_path) == ["checkpoint_6.pt"]
