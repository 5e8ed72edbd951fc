"""What `Checkpoint` asks of a store, and what it promises in return."""

from instep.handlers import Checkpoint, DiskSaver

from checkpoints import counting_job, names_in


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
