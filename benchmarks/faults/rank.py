"""One rank's part: the example job, with a journal and perhaps a fault attached from outside.

torchrun runs this file as a script, with the file of a pickled `Order`.
"""

import os
import pickle
import sys
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

from files import digest
from ignite.engine import Events
from injection import Injector
from journal import Journal
from plan import MAX_EPOCHS, Trial
from reference import validation_results

from instep.distributed import launch, world

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@dataclass(frozen=True)
class Order:
    task: str
    run_folder: Path
    """For the job's own files. A resumed run has the same one."""
    folder: Path
    """For this attempt's journals and logs."""
    trial: Trial | None = None
    step: int = 0


def work(order):
    sys.path.append(str(EXAMPLES))
    from train import build

    notes = Journal(order.folder, world().rank)
    notes.write("process", group=os.getpgrp(), parent=os.getppid())
    with (order.folder / f"rank-{world().rank}.log").open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())

    job = build(order.task, order.run_folder)
    _keep_journal(job, order, notes)
    injector = Injector(order, job, notes)
    try:
        with warnings.catch_warnings(record=True) as caught, injector:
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
        warnings=[str(warning.message) for warning in caught],
    )


def _keep_journal(job, order, notes):
    @job.trainer.on(Events.ITERATION_COMPLETED)
    def note_step(trainer):
        # Added up over the ranks, it stands for the global batch however that was shared out.
        samples = sum(zlib.crc32(row.numpy().tobytes()) for row in trainer.state.batch[0])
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
    launch(work, pickle.loads(Path(sys.argv[1]).read_bytes()), backend="gloo")
