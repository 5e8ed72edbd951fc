"""What each trial does. It follows from the seed and the trial's number alone."""

import random
from dataclasses import dataclass

# Each kind of fault, and its forms.
FAULTS = {
    "kill": ("before a step", "after a step", "in validation"),
    "short pause": ("before a step", "after a step", "in validation"),
    # Before a step, a pause would leave the others in gradient averaging, where instep has no deadline.
    "long pause": ("after a step", "in validation"),
    "sigterm": ("to one rank", "twice", "to the whole job"),
    "raise in a step": ("in the model",),
    "raise in a handler": ("after a step", "after an epoch", "in validation"),
    "kill the writer": ("in the write", "before the rename", "before the removal"),
    "damage": ("changed bytes", "cut short", "emptied"),
    "full disk": ("in the write",),
}
# The first ends at this limit, and the second by early stopping.
MAX_EPOCHS = {"digits": 3, "diabetes": 60}

_TORCHRUN_EVERY = 25
_TORCHRUN_FAULTS = ("sigterm", "kill", "raise in a handler", "kill the writer", "damage", "full disk")


@dataclass(frozen=True)
class Trial:
    """A run that meets one fault, and a second run that resumes it."""

    number: int
    launcher: str
    task: str
    size: int
    resume_size: int
    kind: str
    form: str
    rank: int
    when: float
    """How far into the run the fault comes, from 0 to 1."""
    where: float
    """How far into the file, for faults that hit one."""

    @property
    def backend(self):
        return "horovod" if self.launcher == "horovod" else "gloo"

    def step(self, epoch_length, last_step):
        # These need two checkpoints to have been written.
        needs_two = self.kind == "damage" or self.form == "before the removal"
        first = 2 * epoch_length + 1 if needs_two else 1
        return first + int(self.when * (last_step + 1 - first))

    def __str__(self):
        return (
            f"{self.kind} ({self.form}) on rank {self.rank}; "
            f"{self.task}, {self.launcher}, {self.size} then {self.resume_size} ranks"
        )


def draw(seed, number, launchers):
    """The kinds take turns, so a short campaign has them all. torchrun is slow to start, and so is rare."""
    chance = random.Random(f"{seed}/{number}")
    quick = [launcher for launcher in launchers if launcher != "torchrun"]
    if "torchrun" in launchers and (not quick or number % _TORCHRUN_EVERY == _TORCHRUN_EVERY - 1):
        turn = number // _TORCHRUN_EVERY if quick else number
        launcher, kind = "torchrun", _TORCHRUN_FAULTS[turn % len(_TORCHRUN_FAULTS)]
    else:
        launcher, kind = quick[number % len(quick)], list(FAULTS)[number % len(FAULTS)]

    size = chance.choice([2, 3])
    others = [other for other in (1, 2, 3) if other != size and (other > 1 or launcher != "torchrun")]
    resume_size = size if chance.random() < 0.6 else chance.choice(others)
    rank = 0 if kind in ("kill the writer", "full disk") else chance.randrange(size)
    task, form = chance.choice(list(MAX_EPOCHS)), chance.choice(FAULTS[kind])
    if launcher == "torchrun" and kind == "sigterm":
        form = "to the whole job"
    return Trial(
        number, launcher, task, size, resume_size, kind, form, rank, chance.random(), chance.random()
    )
