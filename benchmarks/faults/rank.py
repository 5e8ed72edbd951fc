"""One rank's part: the example job, with a journal and perhaps a fault attached from outside.

torchrun runs this file as a script, with the file of a pickled `Order`.
"""

import os
import pickle
import shutil
import sys
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import jobs
import journal
from buckets import Bucket
from changes import Point
from files import digest
from ignite.engine import Events
from injection import Injector
from plan import MAX_EPOCHS, ORDINARY, Saving, Trial
from reference import validation_results

from instep.distributed import launch, world
from instep.handlers import Checkpoint

# It belongs to the process, which may hold several ranks.
_warnings = []


@dataclass(frozen=True)
class Order:
    task: str
    run_folder: Path
    """For the job's own files. A resumed run has the same one. With a bucket, it holds a copy of that."""
    folder: Path
    """For this attempt's journals and logs."""
    saving: Saving = ORDINARY
    bucket: Bucket | None = None
    trial: Trial | None = None
    step: int = 0
    point: Point | None = None
    """For a fault that strikes in a save. Any other goes by the step."""
    after_restart: "Order | None" = None
    """For the ranks that an elastic launcher starts once the fault has struck."""

    @property
    def left_folder(self):
        """For a copy of the job's files as the restart found them."""
        return self.folder / "left"


def work(order):
    if order.after_restart and journal.read(order.folder, "fault"):
        if world().rank == 0:
            shutil.copytree(order.run_folder, order.left_folder)
        order = order.after_restart
    notes = journal.Journal(order.folder, world().rank)
    _note_process(notes)
    with (order.folder / f"rank-{world().rank}.log").open("a") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    warnings.showwarning = lambda message, *_: _warnings.append(str(message))

    job = jobs.build(order.task, order.bucket.url if order.bucket else order.run_folder, order.saving)
    _keep_journal(job, order, notes)
    injector = Injector(order, job, notes)
    try:
        with injector:
            state = job.trainer.run(job.loader, max_epochs=MAX_EPOCHS[order.task])
    except Exception as error:
        notes.write("error", text=f"{type(error).__name__}: {error}", step=job.trainer.state.iteration)
        raise
    notes.write(
        "end",
        step=state.iteration,
        epoch_length=state.epoch_length,
        stopped_by=state.stop_reason and state.stop_reason.handler,
        weights=digest(jobs.whole_weights(job)),
        warnings=_warnings,
    )


def _note_process(notes):
    notes.write("process", pid=os.getpid(), group=os.getpgrp(), parent=os.getppid())


def _keep_journal(job, order, notes):
    @job.trainer.on(Events.ITERATION_COMPLETED)
    def note_step(trainer):
        # Added up over the ranks, it stands for the global batch however that was shared out.
        samples = sum(zlib.crc32(row.numpy().tobytes()) for row in trainer.state.batch[0].cpu())
        notes.write("step", step=trainer.state.iteration, samples=samples, loss=trainer.state.output)

    def note_state(trainer, topic):
        notes.write(topic, step=trainer.state.iteration, digest=digest(jobs.whole_state(job)))

    job.trainer.add_event_handler(Checkpoint.RESUMED, note_state, "resumed")
    # Gathering the shards would change where the ranks are when a fault strikes.
    if order.trial is None:
        job.trainer.add_event_handler(Events.ITERATION_COMPLETED, note_state, "state")

    @job.trainer.on(Events.EPOCH_STARTED)
    @job.trainer.on(Checkpoint.SAVED_CHECKPOINT)
    @job.evaluator.on(Checkpoint.SAVED_CHECKPOINT)
    def note_promises():
        # While a save is in flight this warns, and gives the file before it.
        places = filter(None, (job.latest.last_checkpoint, job.best.last_checkpoint))
        notes.write("promised", names=[os.path.basename(place) for place in places])

    @job.evaluator.on(Events.COMPLETED)
    def note_validation(evaluator):
        right = validation_results(order.task, jobs.whole_model(job), evaluator.state.dataloader)
        notes.write(
            "validation", step=job.trainer.state.iteration, results=evaluator.state.metrics, right=right
        )


if __name__ == "__main__":
    own_order = pickle.loads(Path(sys.argv[1]).read_bytes())
    # A rank that never gets to join the job must be found and ended too.
    _note_process(journal.Journal(own_order.folder, os.environ["RANK"]))
    launch(work, own_order, backend="gloo")
