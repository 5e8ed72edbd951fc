"""The promises that every trial must keep. Each check yields a sentence for each breach."""

import re
from collections import defaultdict

import naming
from attempts import DEADLINE_SECONDS, HOROVOD_TIMEOUT_SECONDS
from injection import ERROR_TEXT
from plan import STUCK

from instep.distributed.errors import name_ranks

# For the launcher to collect the ranks' errors and end their processes.
_GRACE_SECONDS = 15


def of_any_run(run):
    if run.has_hung:
        yield "the job hung"
    if run.left_behind:
        yield f"processes were left behind: {run.left_behind}"
    for note in run.notes("validation"):
        if note.results != note.right:
            yield f"rank {note.rank} reported {note.results} at step {note.step}, but {note.right} is right"
    if len({(note.step, note.stopped_by, note.weights) for note in run.notes("end")}) > 1:
        yield f"the ranks ended differently: {run.notes('end')}"

    written = {name for note in run.notes("promised") for name in note.names}
    if any(name.startswith("latest") for name in written) and not run.saved.latest:
        yield "no intact checkpoint is left to resume from"
    if any(name.startswith("best") for name in written) and not run.saved.best:
        yield "no intact file of the best weights is left"


def of_a_finished_run(run):
    if run.failure is not None:
        yield f"the job failed: {run.failure}"
    elif len(ends := run.notes("end")) != run.size or ends[0].stopped_by not in (None, "EarlyStopping"):
        yield f"the job did not finish: {ends}"
    yield from _nothing_left_over(run)
    yield from naming.no_alarm(run)


def of_the_faulty_run(run, trial, undisturbed):
    if not (faults := run.notes("fault")):
        yield "the fault never struck"
        return
    deadline = trial.short_deadline or DEADLINE_SECONDS
    if trial.kind == "long pause" and trial.backend == "horovod":
        deadline = HOROVOD_TIMEOUT_SECONDS
    seconds = run.ended_at - faults[0].time
    if not trial.is_survived and seconds > deadline + _GRACE_SECONDS:
        yield f"the job ended only {seconds:.0f} s after the fault"
    if run.saved.damaged:
        yield f"the job left damaged files: {run.saved.damaged}"
    yield from _nothing_lost(run, trial, undisturbed)

    if trial.is_survived:
        yield from of_a_finished_run(run)
    elif trial.kind == "sigterm":
        yield from _stopped_and_saved(run, undisturbed)
        yield from _nothing_left_over(run)
        yield from naming.no_alarm(run)
    elif trial.kind == "elastic restart":
        yield from _nobody_waited_for_the_deadline(run)
    elif run.failure is None:
        yield "the job reported no failure"
    elif trial.kind == "unequal steps":
        yield from _ended_before_the_deadline(run, trial)
    elif trial.needs_the_watchdog_to_end:
        yield from _ended_by_the_watchdog(run, trial)
    else:
        yield from _failed_and_said_why(run, trial)
    if trial.short_deadline:
        yield from naming.of_a_held_up_run(run, trial)
    yield from _same_batches(run, 0, undisturbed)
    yield from _same_numbers(run, undisturbed)


def of_the_resumed_run(run, start, damaged_name, undisturbed):
    """``start`` is the step of the newest intact checkpoint."""
    yield from of_a_finished_run(run)
    yield from _same_batches(run, start, undisturbed)
    right = {note.digest for note in undisturbed.notes("state") if note.step == start}
    if wrong := [note.rank for note in run.notes("resumed") if note.digest not in right]:
        yield f"the ranks {wrong} did not get the undisturbed run's weights and optimizer of that step"
    if not (ends := run.notes("end")):
        return
    if damaged_name and not any(damaged_name in text for note in ends for text in note.warnings):
        yield f"no warning named the damaged file {damaged_name}"
    if set(run.saved.damaged) - {damaged_name}:
        yield f"the job left damaged files: {run.saved.damaged}"
    if run.size != undisturbed.size:
        return

    yield from _same_numbers(run, undisturbed)
    ours, theirs = ends[0], undisturbed.notes("end")[0]
    if (ours.step, ours.weights) != (theirs.step, theirs.weights):
        yield f"the final weights, at step {ours.step}, are not the undisturbed run's, at step {theirs.step}"
    if run.saved.best != undisturbed.saved.best:
        yield f"the best files are {run.saved.best}, and the undisturbed run's are {undisturbed.saved.best}"


def of_both_runs(faulty, resumed):
    if ends := resumed.notes("end"):
        epoch_ends = range(ends[0].epoch_length, ends[0].step + 1, ends[0].epoch_length)
        validated = {note.step for run in (faulty, resumed) for note in run.notes("validation")}
        if missed := set(epoch_ends) - validated:
            yield f"the validations at steps {sorted(missed)} never ran"


def _nothing_lost(run, trial, undisturbed):
    step, epoch_length = run.notes("fault")[0].step, undisturbed.notes("end")[0].epoch_length
    newest = max(run.saved.latest, default=0)
    # A fault in one epoch must not cost the one before, unless that is still being saved.
    if newest < ((step - 1) // epoch_length - trial.saving.is_in_background) * epoch_length:
        yield f"the fault came at step {step}, but the checkpoints are at {list(run.saved.latest)}"
    names = " ".join(name for note in run.notes("promised") for name in note.names)
    if newest < (promised := max(map(int, re.findall(r"latest_checkpoint_(\d+)", names)), default=0)):
        yield f"step {promised} was given as saved, but the checkpoints are at {list(run.saved.latest)}"


def _nothing_left_over(run):
    if run.saved.leftovers:
        yield f"the folder still holds {run.saved.leftovers}"


def _stopped_and_saved(run, undisturbed):
    ends, natural = run.notes("end"), undisturbed.notes("end")[0]
    if len(ends) != run.size:
        yield f"not all ranks stopped in order: {run.failure}"
    elif ends[0].stopped_by != "Preemption" and (ends[0].step, ends[0].stopped_by) != (
        natural.step,
        "EarlyStopping",
    ):
        yield f"the signal did not stop the run: {ends[0]}"
    elif ends[0].step not in run.saved.latest:
        yield f"the run stopped at step {ends[0].step}, but the checkpoints are at {list(run.saved.latest)}"


def _ended_before_the_deadline(run, trial):
    """The wait can never end, so the deadline is not waited for."""
    if trial.backend != "gloo":
        if not run.failure.startswith("MismatchError"):
            yield f"the launcher should have raised a MismatchError, but said: {run.failure}"
        longer = [rank for rank in range(run.size) if not trial.has_fewer_steps(rank)]
        if f"\n  {name_ranks(longer)}: gradient averaging" not in run.failure:
            yield f"the error does not have just the ranks {longer} in gradient averaging: {run.failure}"
    elif not run.failure.startswith("DeadlineError"):
        yield f"the launcher should have raised a DeadlineError, but said: {run.failure}"
    waits = re.findall(r"(?:Waited|waiting for) (\d+) s", run.failure)
    if any(int(seconds) >= trial.short_deadline for seconds in waits):
        yield f"the job ended only at the deadline: {run.failure}"


def _ended_by_the_watchdog(run, trial):
    if run.ended_at - run.notes("fault")[0].time < trial.short_deadline:
        yield f"the job was ended before the deadline: {run.failure}"
    if trial.is_under_torchrun:
        agents = run.size if trial.launcher == "hosts" else 2
        if (statuses := re.findall(r"failed \(exitcode: (-?\d+)\)", run.failure)) != ["1"] * agents:
            yield f"a rank of each of the {agents} agents should have exited with status 1: {statuses}"
    elif not run.failure.startswith("DeadlineError"):
        yield f"the launcher should have raised a DeadlineError, but said: {run.failure}"


def _failed_and_said_why(run, trial):
    errors = {note.rank: note.text for note in run.notes("error")}
    everyone = range(run.size)
    # Ranks that wait in gradient averaging hear nothing from instep. Their launcher ends them.
    late = [rank for rank in everyone if rank != trial.rank], f"s for rank {trial.rank}."
    killed = "A process that held several ranks" if trial.backend == "xla" else f"Rank {trial.rank}"
    must_know, cause = {
        **dict.fromkeys(("long pause", *STUCK), late),
        "raise in a step": ([trial.rank], ERROR_TEXT),
        "raise in a handler": ([trial.rank] if trial.form == "after an epoch" else everyone, ERROR_TEXT),
        "full disk": (everyone, "File too large"),
        "failed write": (everyone, ERROR_TEXT),
        "failed store": (everyone, "s3://"),
    }.get(trial.kind, ([], f"{killed} was killed"))
    causes = [cause]
    if trial.kind == "long pause" and trial.backend == "horovod":
        # A rank that Horovod has blocked hears only of a lost connection, and others may list it as late.
        causes += [f"Lost contact with rank {trial.rank} ", "s for ranks "]
        if run.size > 2:
            # The launcher ends it as soon as another rank has given up.
            must_know = [rank for rank in must_know if rank in errors]
            causes.append("Lost contact with at least one of ranks ")
    for rank in must_know:
        if not any(each in errors.get(rank, "") for each in causes):
            yield f"rank {rank} should have raised {cause!r}, but raised {errors.get(rank)!r}"
    if not trial.is_under_torchrun and not any(each in run.failure for each in causes):
        yield f"the launcher should have said {cause!r}, but said: {run.failure}"
    steps = {note.rank: note.step for note in run.notes("error")}
    if trial.kind in ("full disk", "failed write", "failed store") and len(set(steps.values())) > 1:
        yield f"the ranks raised at different steps: {steps}"
    if not trial.short_deadline:
        yield from _nobody_waited_for_the_deadline(run)


def _nobody_waited_for_the_deadline(run):
    if errors := [note.text for note in run.notes("error") if note.text.startswith("DeadlineError")]:
        yield f"a rank noticed the fault only at the deadline: {errors}"


def _same_batches(run, start, undisturbed):
    for rank in range(run.size):
        steps = [note.step for note in run.notes("step") if note.rank == rank]
        if steps != list(range(start + 1, start + 1 + len(steps))):
            yield f"rank {rank} should have gone on from step {start}, but took the steps {steps}"
    right = _global_batches(undisturbed)
    if wrong := [step for step, batch in _global_batches(run).items() if batch != right.get(step, batch)]:
        yield f"the steps {wrong} had the wrong samples"


def _global_batches(run):
    shares = defaultdict(list)
    for note in run.notes("step"):
        shares[note.step].append(note.samples)
    return {step: sum(parts) for step, parts in shares.items() if len(parts) == run.size}


def _same_numbers(run, undisturbed):
    for topic, name in ("step", "loss"), ("validation", "results"):
        right = {(note.rank, note.step): getattr(note, name) for note in undisturbed.notes(topic)}
        if wrong := [n.step for n in run.notes(topic) if getattr(n, name) != right.get((n.rank, n.step))]:
            yield f"the {topic} {name} first left the undisturbed run's at step {min(wrong)}"
