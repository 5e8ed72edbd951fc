"""What `Checkpoint` asks of a store, and what it promises in return."""

import threading
from concurrent.futures import Future
from contextlib import nullcontext
from unittest import mock

import pytest

from instep.handlers import Checkpoint, DiskSaver
from instep.handlers.checkpoint.stores.disk import DiskStore

from checkpoints import counting_job, names_in


@pytest.mark.parametrize("fails", [False, True])
def test_removal_and_the_saved_event_follow_the_completion_of_a_save(tmp_path, fails):
    save_now, seen = DiskStore.save, []

    def save_later(store, *arguments):
        def work():
            seen.append(("writing", names_in(tmp_path)))
            if fails:
                future.set_exception(OSError("no room"))
            else:
                future.set_result(save_now(store, *arguments).result())

        future = Future()
        threading.Timer(0.05, work).start()
        return future

    trainer, model = counting_job()
    checkpoint = Checkpoint({"model": model}, tmp_path)
    checkpoint.attach(trainer)
    trainer.run([0])
    trainer.on(Checkpoint.SAVED_CHECKPOINT)(lambda: seen.append(("saved", names_in(tmp_path))))
    with mock.patch.object(DiskStore, "save", save_later), pytest.raises(OSError) if fails else nullcontext():
        trainer.run([0, 0])
    assert seen == [("writing", ["model_1.pt"]), *([] if fails else [("saved", ["model_2.pt"])])]
    assert names_in(tmp_path) == [checkpoint.last_checkpoint.name]


def test_a_subclass_of_disk_saver_sees_each_file_and_resumes(tmp_path):
    uploads = []

    class Uploading(DiskSaver):
        def __call__(self, checkpoint, filename, metadata=None):
            super().__call__(checkpoint, filename, metadata)
            uploads.append(filename)

    for max_epochs in (1, 2):
        trainer, model = counting_job()
        saver = Uploading(tmp_path, require_empty=False)
        Checkpoint({"trainer": trainer, "model": model}, saver, resume=True).attach(trainer)
        trainer.run(range(2), max_epochs=max_epochs)
    assert (uploads, names_in(tmp_path)) == (["checkpoint_2.pt", "checkpoint_4.pt"], ["checkpoint_4.pt"])
    assert (trainer.seen, model.steps) == ([0, 1], 4)
