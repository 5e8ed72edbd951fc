"""What each trial does. It follows from the seed, the trial's number and the launchers alone."""

import random
from dataclasses import dataclass
from typing import NamedTuple

_MOMENTS = ("before a step", "after a step", "in validation")
_WAYS_TO_STICK = ("asleep", "on a lock", "on a pipe")
# Each kind of fault, and its forms.
FAULTS = {
    "kill": _MOMENTS,
    "short pause": _MOMENTS,
    "long pause": _MOMENTS,
    "sigterm": ("to one rank", "twice", "to the whole job"),
    "raise in a step": ("in the model",),
    "raise in a handler": ("after a step", "after an epoch", "in validation"),
    "kill the writer": ("in the write", "before the rename", "before the removal"),
    "damage": ("changed bytes", "cut short", "emptied"),
    "full disk": ("in the write",),
    "stuck in a step": _WAYS_TO_STICK,
    "stuck in the loader": _WAYS_TO_STICK,
    "unequal steps": ("a shorter epoch", "a longer epoch", "a shorter run"),
    "network cut": ("the store's host", "another host"),
    "elastic restart": _MOMENTS,
}
STUCK = ("stuck in a step", "stuck in the loader")
# The first ends at this limit, and the second by early stopping.
MAX_EPOCHS = {"digits": 3, "diabetes": 60}

_ON_ONE_HOST = [kind for kind in FAULTS if kind not in ("network cut", "elastic restart")]
# A kind that is listed several times comes up that much more often.
_QUICK = {"gloo": 3 * _ON_ONE_HOST, "horovod": _ON_ONE_HOST}
_SLOW = {
    "torchrun": [
        *("elastic restart", "sigterm", "kill", "raise in a handler", "stuck in the loader"),
        *("elastic restart", "kill the writer", "damage", "full disk"),
    ],
    "hosts": ["network cut", "network cut"],
    # A pause or a file size limit would hit all the threads, and not one rank.
    "xla": [kind for kind in _ON_ONE_HOST if kind not in ("short pause", "long pause", "full disk")],
}
LAUNCHERS = (*_QUICK, *_SLOW)
# So that the slow turns all come up in 100 trials.
_SLOW_EVERY = 5


class Saving(NamedTuple):
    """How the job saves. By default one rank writes a file to the disk, while training waits."""

    is_sharded: bool = False
    is_in_background: bool = False
    is_remote: bool = False
    overwrites: bool = False
    """The checkpoint to resume from always has the same name."""
    is_large: bool = False
    """Its files go to a store in several parts."""

    @property
    def way(self):
        chosen = {"sharded": self.is_sharded, "background": self.is_in_background, "remote": self.is_remote}
        return ", ".join(word for word, is_chosen in chosen.items() if is_chosen) or "ordinary"

    def __str__(self):
        return self.way + ", one name" * self.overwrites + ", large" * self.is_large


ORDINARY = Saving()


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
    which: float = 0.0
    """How far down the files of a folder, for damage to one."""
    saving: Saving = ORDINARY
    is_slow: bool = False
    """A background save stalls before its fault, so that training and other saves get ahead of it."""

    @property
    def backend(self):
        return "gloo" if self.is_under_torchrun else self.launcher

    @property
    def is_under_torchrun(self):
        return self.launcher in ("torchrun", "hosts")

    @property
    def short_deadline(self):
        """The INSTEP_TIMEOUT that is set just before a fault that makes ranks wait."""
        if self.kind == "unequal steps":
            # The job must end at half of this, and that must be told apart from the deadline.
            return 8
        return 5 if self.kind in (*STUCK, "long pause", "network cut") else None

    @property
    def needs_the_watchdog_to_end(self):
        """Whether ranks wait in torch's gradient averaging, which by default has torch's own timeout."""
        in_averaging = self.kind in (*STUCK, "network cut") or (
            self.kind == "long pause" and self.form == "before a step"
        )
        return in_averaging and self.backend == "gloo"

    @property
    def is_survived(self):
        return self.kind == "short pause" or self.form == "drops a file once"

    def has_fewer_steps(self, rank):
        """In a trial of unequal steps. One rank's epoch is longer where all the others' are shorter."""
        return (rank == self.rank) != (self.form == "a longer epoch")

    def step(self, epoch_length, last_step):
        # These need two checkpoints to have been written.
        needs_two = self.kind == "damage" or self.form == "before the removal"
        first = 2 * epoch_length + 1 if needs_two else 1
        step = first + int(self.when * (last_step + 1 - first))
        # An epoch that ends after its last step is no shorter.
        return step - 1 if self.kind == "unequal steps" and step % epoch_length == 0 else step

    def __str__(self):
        return (
            f"{self.kind} ({self.form}) on rank {self.rank}; "
            f"{self.task}, {self.launcher}, {self.size} then {self.resume_size} ranks"
        ) + ("" if self.saving == ORDINARY else f"; {self.saving}")


def draw(seed, number, launchers):
    launcher, kind, earlier = _turn(number, launchers)
    forms = FAULTS[kind]
    form = forms[(random.Random(f"{seed}/{launcher}/{kind}").randrange(len(forms)) + earlier) % len(forms)]
    if launcher == "torchrun" and kind == "sigterm":
        form = "to the whole job"

    chance = random.Random(f"{seed}/{number}")
    size = chance.choice([2, 3])
    smallest = 2 if launcher in ("torchrun", "hosts") else 1
    others = [other for other in range(smallest, 4) if other != size]
    resume_size = size if chance.random() < 0.6 or kind == "elastic restart" else chance.choice(others)
    if kind in ("kill the writer", "full disk") or form == "the store's host":
        rank = 0
    else:
        rank = chance.randrange(1 if form == "another host" else 0, size)
    task = chance.choice(list(MAX_EPOCHS))
    return Trial(
        number, launcher, task, size, resume_size, kind, form, rank, chance.random(), chance.random()
    )


def _turn(number, launchers):
    """The launcher, the kind, and how often that pair came before. By turns, a short campaign has all."""
    quick, slow = _pairs(_QUICK, launchers), _pairs(_SLOW, launchers)
    if not (quick and slow):
        pairs, turn = quick or slow, number
    elif number % _SLOW_EVERY == _SLOW_EVERY - 1:
        pairs, turn = slow, number // _SLOW_EVERY
    else:
        pairs, turn = quick, number - number // _SLOW_EVERY
    laps, place = divmod(turn, len(pairs))
    pair = pairs[place]
    return *pair, laps * pairs.count(pair) + pairs[:place].count(pair)


def _pairs(kinds_by_launcher, launchers):
    """Each launcher's turns are spread evenly among the others'."""
    placed = [
        (place / len(kinds), launcher, kind)
        for launcher, kinds in kinds_by_launcher.items()
        for place, kind in enumerate(kinds)
        if launcher in launchers
    ]
    return [(launcher, kind) for _, launcher, kind in sorted(placed)]
