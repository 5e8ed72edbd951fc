"""A trial from start to verdict."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import attempts
import buckets
import changes
import checks
import files
import reports
from interpreter import XlaInterpreter
from plan import Saving, Trial
from rank import Order


class Verdict(NamedTuple):
    trial: Trial
    breaches: list
    seconds_to_end: float = 0.0
    """From the fault until the job's last process was gone, or until an elastic job had started anew."""
    steps_lost: int = 0
    was_reported: bool = False


class Campaign:
    def __init__(self, folder, xla_python):
        self._folder, self._undisturbed = folder, {}
        self._xla = XlaInterpreter(xla_python)
        self._servers, self._s3 = ExitStack(), None

    def close(self):
        with self._servers:
            self._xla.close()

    def run(self, trial):
        """Keeps the trial's folder if a promise was broken."""
        folder, undisturbed = self._folder / f"trial-{trial.number}", self._undisturbed_run(trial)
        end = undisturbed.notes("end")[0]
        step = trial.step(end.epoch_length, end.step)
        second_order = self._order(trial, folder, "resumed")
        point = changes.point_of(trial, undisturbed)
        order = replace(second_order, folder=folder / "faulty", trial=trial, step=step, point=point)
        if trial.kind == "elastic restart":
            order = replace(order, after_restart=second_order)
            job = self._attempt(trial.launcher, trial.size, order)
            if not order.left_folder.exists():
                breaches = [*checks.of_any_run(job), f"the job did not start anew: {job.failure}"]
                return Verdict(trial, [f"with the fault at step {step}: {text}" for text in breaches])
            faulty, resumed = _before_and_after_the_restart(job, order)
        else:
            faulty, resumed = self._attempt(trial.launcher, trial.size, order), None
        breaches = [*checks.of_any_run(faulty), *checks.of_the_faulty_run(faulty, trial, undisturbed)]
        if breaches:
            return Verdict(
                trial, [f"with the fault at {point or f'step {step}'}: {text}" for text in breaches]
            )

        intact, damaged_name = dict(faulty.saved.latest), None
        if trial.kind == "damage":
            newest = intact.pop(max(intact))
            file = files.damage(newest, trial.form, trial.which, trial.where)
            if order.bucket:
                order.bucket.follow(file, order.run_folder)
            damaged_name = newest.name
        start = max(intact, default=0)

        resumed = resumed or self._attempt(trial.launcher, trial.resume_size, second_order)
        breaches = [
            *checks.of_any_run(resumed),
            *checks.of_the_resumed_run(resumed, start, damaged_name, undisturbed),
            *checks.of_both_runs(faulty, resumed),
        ]
        seconds = faulty.ended_at - faulty.notes("fault")[0].time
        steps_lost = max((note.step for note in faulty.notes("step")), default=0) - start
        was_reported = bool(reports.headings(faulty.output()))
        if not breaches:
            shutil.rmtree(folder)
        breaches = [f"resumed from step {start}: {text}" for text in breaches]
        return Verdict(trial, breaches, seconds, steps_lost, was_reported)

    def _attempt(self, launcher, size, order):
        return (self._xla.run if launcher == "xla" else attempts.run)(launcher, size, order)

    def _order(self, trial, folder, name):
        """For a run without a fault."""
        bucket = None
        if trial.saving.is_remote:
            self._s3 = self._s3 or self._servers.enter_context(buckets.serving())
            bucket = buckets.Bucket(self._s3, self._s3.new_bucket())
        return Order(trial.task, folder / "run", folder / name, trial.saving, bucket)

    def _undisturbed_run(self, trial):
        name = f"undisturbed-{trial.task}-{trial.backend}-{trial.size}-{trial.saving}".replace(", ", "-")
        if name not in self._undisturbed:
            order = self._order(trial, self._folder / name, "notes")
            run = self._attempt(trial.backend, trial.size, order)
            # When and where a job saves must not change its results.
            plain = replace(trial, saving=Saving(trial.saving.is_sharded))
            right = run if plain == trial else self._undisturbed_run(plain)
            if breaches := [*checks.of_any_run(run), *checks.of_the_resumed_run(run, 0, None, right)]:
                raise RuntimeError(f"The job fails without any fault, in {order.folder}: {breaches[0]}")
            self._undisturbed[name] = run
        return self._undisturbed[name]


def _before_and_after_the_restart(job, order):
    """One elastic job as the two runs of any other trial."""
    after = replace(job, folder=order.after_restart.folder)
    restarted_at = min(note.time for note in after.notes("process"))
    return replace(job, ended_at=restarted_at, saved=files.survey(order.left_folder)), after
