"""The changes that a rank's saves make to the folder, and the one of them at which a fault strikes.

An undisturbed run notes them all. A trial picks one from those notes, so no point of a save is left out.
"""

import threading
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from plan_of_saves import AFTER_ITS_FILE, IN_A_REMOVAL, IN_ITS_FILE, IN_THE_COMMIT, actor_of

from instep.handlers.checkpoint.stores.disk import DiskStore
from instep.handlers.checkpoint.stores.folders.local import LocalFolder
from instep.handlers.checkpoint.stores.folders.remote import RemoteFolder


class Point(NamedTuple):
    """A rank's change, by its number among those of one stage of a save."""

    stage: str
    number: int
    byte: int | None
    """If the change is a write, how much of it comes before the fault. None for all, with the file closed."""


def point_of(trial, undisturbed):
    """None for a fault that goes by the step."""
    if trial.kind == "failed store" and trial.form != "between parts":
        stages = IN_ITS_FILE, IN_THE_COMMIT
    elif trial.kind in ("kill in a save", "failed write") or trial.form == "during a write":
        stages = [trial.form if trial.form in (IN_THE_COMMIT, IN_A_REMOVAL) else IN_ITS_FILE]
    else:
        return None
    changes = [
        note
        for note in undisturbed.notes("change")
        if note.rank == actor_of(trial) and note.stage in stages
        if note.size is not None or trial.kind == "kill in a save"
    ]
    # A signal must leave some of the run to stop.
    change = changes[int(trial.when * len(changes) / (3 if trial.kind == "sigterm" else 1))]
    byte = None if trial.form == AFTER_ITS_FILE else int(trial.where * (change.size or 0))
    return Point(change.stage, change.number, byte)


class Changes:
    """Notes each change, and calls ``strike(name)`` at the point. That may be in a background thread."""

    def __init__(self, trainer, notes, point, strike):
        self._trainer, self._notes, self._point, self._strike = trainer, notes, point, strike
        self._counts, self._lock, self._thread = Counter(), threading.Lock(), threading.local()

    def watch(self):
        """For the rest of this process's life."""
        for kind in LocalFolder, RemoteFolder:
            kind.writing = self._watching_writes(kind.writing)
            for method in "rename", "remove", "remove_if_empty":
                setattr(kind, method, self._watching(getattr(kind, method), method))
        DiskStore.remove = self._marking_removals(DiskStore.remove)

    def _watching_writes(self, writing):
        @contextmanager
        def watched(folder, name, *others):
            stage, number = self._count(IN_ITS_FILE if _is_a_ranks_own(name) else IN_THE_COMMIT)
            is_due = self._is_due(stage, number)
            with writing(folder, name, *others) as file:
                yield (
                    stream := _Stream(file, self._point.byte if is_due else None, lambda: self._strike(name))
                )
                stream.end()
            if is_due and self._point.byte is None:
                self._strike(name)
            self._note(stage, number, f"write {name}", stream.size)

        return watched

    def _watching(self, change, method):
        def watched(folder, *names):
            stage, number = self._count(IN_THE_COMMIT)
            what = " ".join((method, *names))
            if self._is_due(stage, number):
                self._strike(what)
            change(folder, *names)
            self._note(stage, number, what, size=None)

        return watched

    def _marking_removals(self, remove):
        def marked(*arguments):
            self._thread.stage = IN_A_REMOVAL
            try:
                remove(*arguments)
            finally:
                del self._thread.stage

        return marked

    def _count(self, stage):
        """What comes before the first step is no save, but the check that the folder can be written."""
        if not self._trainer.state.iteration:
            return None, 0
        stage = getattr(self._thread, "stage", stage)
        with self._lock:
            self._counts[stage] += 1
            return stage, self._counts[stage]

    def _is_due(self, stage, number):
        return self._point is not None and (stage, number) == (self._point.stage, self._point.number)

    def _note(self, stage, number, what, size):
        self._notes.write("change", stage=stage, number=number, what=what, size=size)


class _Stream:
    """Passes writes on to a file, and calls ``strike`` once that has ``limit`` bytes."""

    def __init__(self, file, limit, strike):
        self._file, self._limit, self._strike, self.size = file, limit, strike, 0

    def write(self, data):
        data = memoryview(data).cast("B")
        head = len(data) if self._limit is None else self._limit - self.size
        self._file.write(data[:head])
        if head < len(data):
            self.end()
            self._file.write(data[head:])
        self.size += len(data)
        return len(data)

    def end(self):
        """The file may be shorter than it was in the undisturbed run."""
        if self._limit is not None:
            self._limit = None
            self.flush()
            self._strike()

    def flush(self):
        self._file.flush()


def _is_a_ranks_own(name):
    """An ordinary checkpoint, a rank's part of a sharded one, or its word that the part is written."""
    return name.endswith((".pt", ".distcp", ".json")) and name != "instep.pt"
