"""What each trial of sharded, background and remote saves does. It follows from the seed and its number."""

import random
from dataclasses import replace
from itertools import product

from plan import FAULTS, MAX_EPOCHS, Saving, Trial

IN_ITS_FILE, AFTER_ITS_FILE = "in its file", "after its file"
IN_THE_COMMIT, IN_A_REMOVAL = "in the commit", "in a removal"
SAVE_FAULTS = {
    "kill in a save": (IN_ITS_FILE, IN_THE_COMMIT, IN_A_REMOVAL, AFTER_ITS_FILE),
    "failed write": (IN_ITS_FILE, IN_THE_COMMIT),
    "failed store": ("refuses a file", "drops a file", "drops a file once", "between parts", "goes down"),
    "damage": (*FAULTS["damage"], "deleted"),
    "sigterm": ("during a write",),
    "kill": FAULTS["kill"],
    "raise in a handler": ("after a step", "after an epoch"),
}
SAVINGS = [Saving(*choices) for choices in product((False, True), repeat=3) if any(choices)]

# A kind that is listed several times comes up that much more often.
_TURNS = [
    *("kill in a save", "failed store", "damage", "failed write", "kill in a save", "sigterm"),
    *("kill in a save", "failed store", "damage", "failed write", "kill", "raise in a handler"),
]


def draw(seed, number):
    laps, place = divmod(number, len(_TURNS))
    kind = _TURNS[place]
    forms = SAVE_FAULTS[kind]
    rounds, turn = divmod(laps * _TURNS.count(kind) + _TURNS[:place].count(kind), len(forms))
    form = forms[turn]
    savings = [saving for saving in SAVINGS if _can_meet(saving, kind, form)]
    random.Random(f"{seed}/{kind}/{form}").shuffle(savings)
    saving = savings[rounds % len(savings)]

    chance = random.Random(f"{seed}/saves/{number}")
    size, task = chance.choice([2, 3]), chance.choice(list(MAX_EPOCHS))
    resume_size = size if chance.random() < 0.6 else chance.choice([n for n in (1, 2, 3) if n != size])
    rank = chance.randrange(size)
    if form == "between parts":
        # The task with few saves, since these are large.
        saving, task = saving._replace(is_large=True), "digits"
    elif kind != "damage":
        saving = saving._replace(overwrites=chance.random() < 1 / 3)
    fractions = chance.random(), chance.random(), chance.random()
    trial = Trial(number, "gloo", task, size, resume_size, kind, form, rank, *fractions, saving)
    if kind not in ("kill in a save", "failed write", "failed store"):
        return trial
    # A rank can also be killed while another writes.
    is_any_rank = kind == "kill in a save" and chance.random() < 1 / 3
    is_slow = saving.is_in_background and chance.random() < 2 / 3
    return replace(trial, rank=rank if is_any_rank else actor_of(trial), is_slow=is_slow)


def actor_of(trial):
    """The rank whose change to the folder sets the fault off."""
    is_the_writers = not trial.saving.is_sharded or trial.form in (IN_THE_COMMIT, IN_A_REMOVAL)
    return 0 if is_the_writers else trial.rank


def _can_meet(saving, kind, form):
    if kind == "failed store":
        return saving.is_remote
    # An ordinary file is its own commit, and without it nothing shows that there was a checkpoint.
    return saving.is_sharded or form not in (IN_THE_COMMIT, "deleted")
