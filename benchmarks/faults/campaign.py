"""A trial from start to verdict."""

import shutil
from dataclasses import replace
from typing import NamedTuple

import attempts
import checks
import files
import reports
from interpreter import XlaInterpreter
from plan import Trial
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

    def close(self):
        self._xla.close()

    def run(self, trial):
        """Keeps the trial's folder if a promise was broken."""
        folder, undisturbed = self._folder / f"trial-{trial.number}", self._undisturbed_run(trial)
        end = undisturbed.notes("end")[0]
        step = trial.step(end.epoch_length, end.step)
        order = Order(trial.task, folder / "run", folder / "faulty", trial, step)
        second_order = Order(trial.task, folder / "run", folder / "resumed")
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
            return Verdict(trial, [f"with the fault at step {step}: {text}" for text in breaches])

        intact, damaged_name = dict(faulty.saved.latest), None
        if trial.kind == "damage":
            newest = intact.pop(max(intact))
            files.damage(newest, trial.form, trial.where)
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

    def _undisturbed_run(self, trial):
        name = f"undisturbed-{trial.task}-{trial.backend}-{trial.size}"
        if name not in self._undisturbed:
            order = Order(trial.task, self._folder / name / "run", self._folder / name / "notes")
            run = self._attempt(trial.backend, trial.size, order)
            if breaches := [*checks.of_any_run(run), *checks.of_a_finished_run(run)]:
                raise RuntimeError(f"The job fails without any fault, in {order.folder}: {breaches[0]}")
            self._undisturbed[name] = run
        return self._undisturbed[name]


def _before_and_after_the_restart(job, order):
    """One elastic job as the two runs of any other trial."""
    after = replace(job, folder=order.after_restart.folder)
    restarted_at = min(note.time for note in after.notes("process"))
    return replace(job, ended_at=restarted_at, saved=files.survey(order.left_folder)), after
