"""A trial from start to verdict."""

import shutil
from typing import NamedTuple

import attempts
import checks
import files
from plan import Trial
from rank import Order


class Verdict(NamedTuple):
    trial: Trial
    breaches: list
    seconds_to_end: float = 0.0
    """From the fault until the job's last process was gone."""
    steps_lost: int = 0


class Campaign:
    def __init__(self, folder):
        self._folder, self._undisturbed = folder, {}

    def run(self, trial):
        """Keeps the trial's folder if a promise was broken."""
        folder, undisturbed = self._folder / f"trial-{trial.number}", self._undisturbed_run(trial)
        end = undisturbed.notes("end")[0]
        order = Order(
            trial.task, folder / "run", folder / "faulty", trial, trial.step(end.epoch_length, end.step)
        )
        faulty = attempts.run(trial.launcher, trial.size, order)
        breaches = [*checks.of_any_run(faulty), *checks.of_the_faulty_run(faulty, trial, undisturbed)]
        if breaches:
            return Verdict(trial, [f"with the fault at step {order.step}: {text}" for text in breaches])

        intact, damaged_name = dict(faulty.saved.latest), None
        if trial.kind == "damage":
            newest = intact.pop(max(intact))
            files.damage(newest, trial.form, trial.where)
            damaged_name = newest.name
        start = max(intact, default=0)

        order = Order(trial.task, folder / "run", folder / "resumed")
        resumed = attempts.run(trial.launcher, trial.resume_size, order)
        breaches = [
            *checks.of_any_run(resumed),
            *checks.of_the_resumed_run(resumed, start, damaged_name, undisturbed),
            *checks.of_both_runs(faulty, resumed),
        ]
        seconds = faulty.ended_at - faulty.notes("fault")[0].time
        steps_lost = max((note.step for note in faulty.notes("step")), default=0) - start
        if not breaches:
            shutil.rmtree(folder)
        return Verdict(
            trial, [f"resumed from step {start}: {text}" for text in breaches], seconds, steps_lost
        )

    def _undisturbed_run(self, trial):
        name = f"undisturbed-{trial.task}-{trial.backend}-{trial.size}"
        if name not in self._undisturbed:
            order = Order(trial.task, self._folder / name / "run", self._folder / name / "notes")
            run = attempts.run(trial.backend, trial.size, order)
            if breaches := [*checks.of_any_run(run), *checks.of_a_finished_run(run)]:
                raise RuntimeError(f"The job fails without any fault, in {order.folder}: {breaches[0]}")
            self._undisturbed[name] = run
        return self._undisturbed[name]
