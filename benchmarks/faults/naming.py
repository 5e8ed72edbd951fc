"""Checks that the watchdog names the rank that holds a job up, and no other.

Each check yields a sentence for each breach.
"""

import re

import reports
import sticking
from plan import STUCK
from reports import HAS_FINISHED, IS_BUSY, IS_SILENT, WAITS


def no_alarm(run):
    if found := reports.headings(run.output()):
        yield f"a sound job got a report: {found[0]}"
    if late := [text for note in run.notes("end") for text in note.warnings if text.startswith("Waited")]:
        yield f"a sound job got a warning: {late[0]}"


def of_a_held_up_run(run, trial):
    """Every table counts, wherever it appears: in a rank's output, in its error, or in the launcher's."""
    step, output = run.notes("fault")[0].step, run.output()
    errors = "\n".join(note.text for note in run.notes("error"))
    everything = f"{output}\n{errors}\n{run.failure}"
    tables, blamed = reports.tables(everything), reports.blamed(everything)
    # The same table is in several places.
    yield from dict.fromkeys(text for table in tables for text in _of_a_table(table, trial, step))
    culprits = _culprits(trial)
    excused = _silent_in(tables) if _may_block_horovod(trial) else set()
    if innocent := sorted(blamed - culprits - excused):
        yield f"a report blames the innocent ranks {innocent}"
    if not _must_be_reported(run, trial):
        return

    if not (reports.headings(output) and reports.tables(output)):
        yield "no report was printed"
    # Ranks with unequal steps may all be waiting for each other.
    if trial.kind != "unequal steps" and (unnamed := sorted(culprits - blamed)):
        yield f"no report says that the ranks {unnamed} hold the job up"
    if not trial.is_under_torchrun and not reports.tables(run.failure or ""):
        yield f"the launcher's error holds no report: {run.failure}"
    if trial.kind == "network cut":
        told = {rank for table in tables for rank, row in table.items() if row.state == WAITS}
        if untold := sorted(set(range(run.size)) - told):
            yield f"no report says where the ranks {untold} wait"


def _must_be_reported(run, trial):
    if trial.kind == "unequal steps":
        # Where gradient averaging is one of instep's exchanges, the ranks meet and nobody waits.
        return trial.backend == "gloo"
    return not (_may_block_horovod(trial) and "Horovod has been shut down" in (run.failure or ""))


def _may_block_horovod(trial):
    """A frozen peer can block a rank in Horovod with the GIL held, and so its watchdog too."""
    return trial.kind == "long pause" and trial.backend == "horovod"


def _silent_in(tables):
    return {rank for table in tables for rank, row in table.items() if row.state == IS_SILENT}


def _culprits(trial):
    if trial.kind == "unequal steps":
        return set(filter(trial.has_fewer_steps, range(trial.size)))
    # The report for the whole job is made by ranks that still reach the store.
    return set(range(1, trial.size)) if trial.form == "the store's host" else {trial.rank}


def _of_a_table(table, trial, step):
    without_store = _culprits(trial) if trial.kind == "network cut" else set()
    if len(table) == 1 and table.keys() <= without_store:
        # A rank that is cut off can speak only of itself.
        without_store = set()
    elif table.keys() != set(range(trial.size)):
        yield f"a report covers the ranks {sorted(table)} of {trial.size}"
    for rank, row in table.items():
        if rank in without_store:
            wanted = _unless(row.state == IS_SILENT, "is not answering")
        else:
            wanted = _wanted_of(rank, row, trial, step)
        if wanted:
            yield f"a report says that rank {rank} {row.text!r}, but it {wanted}"


def _wanted_of(rank, row, trial, step):
    """The truth about the rank, unless the row tells it. ``step`` is the faulty rank's iteration."""
    if trial.kind == "unequal steps":
        if trial.has_fewer_steps(rank):
            states = (WAITS, HAS_FINISHED) if trial.form == "a shorter run" else (WAITS,)
            is_right = row.state in states and row.iteration == step and "gradient averaging" not in row.text
            return _unless(is_right, f"has left the steps after iteration {step}")
        return _unless_averaging(row, step + 1)
    if trial.kind in STUCK:
        if rank == trial.rank:
            place = sticking.place_of(trial.form)
            is_right = (row.state, row.iteration, row.place) == (IS_BUSY, step, place)
            return _unless(is_right, f"is in no collective, iteration {step}, at {place}")
        # An engine counts an iteration once it has the batch.
        return _unless_averaging(row, step + (trial.kind == "stuck in the loader"))
    if trial.kind == "long pause" and rank == trial.rank:
        return _unless(row.state == IS_SILENT, "is not answering")
    if _may_block_horovod(trial) and row.state == IS_SILENT:
        return None
    # A cut can catch a rank that is still in the last exchange of the step before.
    is_near = row.iteration in (step - 1, step) if trial.kind == "network cut" else row.iteration == step
    return _unless(row.state == WAITS and is_near, f"waits in iteration {step}")


def _unless_averaging(row, iteration):
    # Before its second forward pass, DDP broadcasts the order of its buckets.
    operations = "gradient averaging" + "|DistributedDataParallel's broadcast" * (iteration == 2)
    is_right = bool(re.match(f"waits? in ({operations})", row.text))
    is_right &= row.iteration == iteration and bool(re.fullmatch(r"rank\.py:\d+ in work", row.place or ""))
    return _unless(is_right, f"waits in gradient averaging, iteration {iteration}, in rank.py's work")


def _unless(is_right, truth):
    return None if is_right else truth
