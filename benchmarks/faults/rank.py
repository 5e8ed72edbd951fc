"""One rank's part: the example job, with a journal and perhaps a fault attached from outside.

torchrun runs this file as a script, with the file of a pickled `Order`.
"""

import os
import pickle
import shutil
import sys
import threading
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import journal
import torch
from files import digest
from ignite.engine import Events
from injection import Injector
from plan import MAX_EPOCHS, Trial
from reference import validation_results

from instep.distributed import launch, world

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

# Both belong to the process, which may hold several ranks.
_warnings = []
_generator_lock = threading.Lock()


@dataclass(frozen=True)
class Order:
    task: str
    run_folder: Path
    """For the job's own files. A resumed run has the same one."""
    folder: Path
    """For this attempt's journals and logs."""
    trial: Trial | None = None
    step: int = 0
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

    job = _build(order)
    _keep_journal(job, order, notes)
    injector = Injector(order, job, notes)
    try:
        with injector:
            state = job.trainer.run(job.loader, max_epochs=MAX_EPOCHS[order.task])
    except Exception as error:
        notes.write("error", text=f"{type(error).__name__}: {error}")
        raise
    notes.write(
        "end",
        step=state.iteration,
        epoch_length=state.epoch_length,
        stopped_by=state.stop_reason and state.stop_reason.handler,
        weights=digest(job.model.state_dict()),
        warnings=_warnings,
    )


def _note_process(notes):
    notes.write("process", group=os.getpgrp(), parent=os.getppid())


def _build(order):
    sys.path.append(str(EXAMPLES))
    from tasks import TASKS
    from train import build

    if world().backend != "xla":
        return build(order.task, order.run_folder)
    make = TASKS[order.task]

    def make_alone():
        """Threads share torch's generator, so their first weights repeat only if they take turns."""
        world().barrier()
        with _generator_lock:
            torch.manual_seed(0)
            return make()

    world().barrier()
    TASKS[order.task] = make_alone
    return build(order.task, order.run_folder)


def _keep_journal(job, order, notes):
    @job.trainer.on(Events.ITERATION_COMPLETED)
    def note_step(trainer):
        # Added up over the ranks, it stands for the global batch however that was shared out.
        samples = sum(zlib.crc32(row.numpy().tobytes()) for row in trainer.state.batch[0].cpu())
        notes.write("step", step=trainer.state.iteration, samples=samples, loss=trainer.state.output)

    @job.trainer.on(Events.EPOCH_STARTED)
    def note_files(trainer):
        names = [path.name for path in order.run_folder.glob("[!.]*.pt")]
        notes.write("files", names=names)

    @job.evaluator.on(Events.COMPLETED)
    def note_validation(evaluator):
        right = validation_results(order.task, job.model, evaluator.state.dataloader)
        notes.write(
            "validation", step=job.trainer.state.iteration, results=evaluator.state.metrics, right=right
        )


if __name__ == "__main__":
    own_order = pickle.loads(Path(sys.argv[1]).read_bytes())
    # A rank that never gets to join the job must be found and ended too.
    _note_process(journal.Journal(own_order.folder, os.environ["RANK"]))
    launch(work, own_order, backend="gloo")
