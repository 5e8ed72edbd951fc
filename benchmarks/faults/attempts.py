"""Runs the job once, under one of the launchers, and sees what is left of it."""

import multiprocessing
import os
import signal
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import files
import journal
import rank
import torchrun

from instep.distributed import OutOfStepError
from instep.distributed.launcher.job import Job

DEADLINE_SECONDS = 30
# When a peer is frozen, Horovod can block in the call that starts an operation, until its own timeout.
HOROVOD_TIMEOUT_SECONDS = 10
_GIVE_UP_SECONDS = 180
_ENVIRON = {
    "INSTEP_TIMEOUT": str(DEADLINE_SECONDS),
    "HOROVOD_GLOO_TIMEOUT_SECONDS": str(HOROVOD_TIMEOUT_SECONDS),
}
_SLOW_IMPORTS = [
    "instep.handlers",
    "instep.metrics",
    "s3fs",
    "sklearn.datasets",
    "tensorboardX",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "tqdm.auto",
]


@dataclass
class Attempt:
    size: int
    folder: Path
    failure: str | None
    """What the launcher reported, if the job failed."""
    has_hung: bool
    ended_at: float
    left_behind: list
    saved: files.Saved

    def notes(self, topic):
        return journal.read(self.folder, topic)

    def output(self):
        return "\n".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("*.log")))


def run(launcher, size, order):
    folders = [each.folder for each in (order, order.after_restart) if each]
    for folder in folders:
        folder.mkdir(parents=True)
    failure, has_hung = None, False
    try:
        if launcher == "torchrun":
            failure = torchrun.on_one_host(size, order, _ENVIRON, _GIVE_UP_SECONDS)
        elif launcher == "hosts":
            failure = torchrun.on_hosts(size, order, _ENVIRON, _GIVE_UP_SECONDS)
        else:
            failure = _as_launch_does(launcher, size, order)
    except TimeoutError:
        has_hung = True
    finally:
        ended_at, left_behind = time.time(), [pid for folder in folders for pid in _sweep(folder)]
    left_behind += [pid for note in journal.read(order.folder, "survivors") for pid in note.pids]
    return Attempt(size, order.folder, failure, has_hung, ended_at, left_behind, _survey(order))


def _survey(order):
    if order.bucket is None:
        return files.survey(order.run_folder)
    order.bucket.server.recover()
    order.bucket.copy_to(order.run_folder)
    saved = files.survey(order.run_folder)
    saved.leftovers.extend(f"an open upload of {key}" for key in order.bucket.open_uploads())
    return saved


def _as_launch_does(backend, size, order):
    """But the ranks are forks of a process that has done the imports, which saves seconds each time."""
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    with closing(Job(backend, size, _ENVIRON, start_method="forkserver")) as job:
        try:
            job.run(partial(rank.work, order), _GIVE_UP_SECONDS)
        except OutOfStepError as error:
            (order.folder / "failure.txt").write_text(failure := f"{type(error).__name__}: {error}")
            return failure
    return None


def _sweep(folder):
    """Returns the processes that live on in the ranks' process groups, and ends them."""
    groups = {note.group for note in journal.read(folder, "process")} - {os.getpgrp()}
    # A process that has just been killed may take a moment to go.
    end = time.monotonic() + 2
    while (alive := _members(groups)) and time.monotonic() < end:
        time.sleep(0.05)
    for pid in alive:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return alive


def _members(groups):
    members = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, group = (path / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(group) in groups and state != "Z":
                members.append(int(path.name))
    return members
