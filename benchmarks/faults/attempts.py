"""Runs the job once, under one of the launchers, and sees what is left of it."""

import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import files
import journal
import rank

from instep.distributed import OutOfStepError
from instep.distributed.backends.base import loopback_interface
from instep.distributed.launcher.job import Job

DEADLINE_SECONDS = 30
# When a peer is frozen, Horovod can block in the call that starts an operation, until its own timeout.
HOROVOD_TIMEOUT_SECONDS = 10
_GIVE_UP_SECONDS = 300
_ENVIRON = {
    "INSTEP_TIMEOUT": str(DEADLINE_SECONDS),
    "HOROVOD_GLOO_TIMEOUT_SECONDS": str(HOROVOD_TIMEOUT_SECONDS),
}
_SLOW_IMPORTS = [
    "instep.handlers",
    "instep.metrics",
    "sklearn.datasets",
    "tensorboardX",
    "torch._dynamo",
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


def run(launcher, size, order):
    order.folder.mkdir(parents=True)
    failure, has_hung = None, False
    try:
        failure = (
            _under_torchrun(size, order) if launcher == "torchrun" else _as_launch_does(launcher, size, order)
        )
    except (TimeoutError, subprocess.TimeoutExpired):
        has_hung = True
    finally:
        ended_at, left_behind = time.time(), _sweep(order.folder)
    return Attempt(
        size, order.folder, failure, has_hung, ended_at, left_behind, files.survey(order.run_folder)
    )


def _as_launch_does(backend, size, order):
    """But the ranks are forks of a process that has done the imports, which saves seconds each time."""
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    with closing(Job(backend, size, _ENVIRON, start_method="forkserver")) as job:
        try:
            job.run(partial(rank.work, order), _GIVE_UP_SECONDS)
        except OutOfStepError as error:
            return str(error)
    return None


def _under_torchrun(size, order):
    """Two launchers, as on two machines. The first has all ranks but one."""
    (order.folder / "order").write_bytes(pickle.dumps(order))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-port={port}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--log-dir={order.folder / 'torchrun'}"]
    # One thread for each rank, as `launch` gives: the model's outputs change with the number.
    environ = {"OMP_NUM_THREADS": "1", **os.environ} | _ENVIRON | {"GLOO_SOCKET_IFNAME": loopback_interface()}
    log, launchers = order.folder / "torchrun.log", []
    try:
        for node, ranks in enumerate([size - 1, 1]):
            own = [f"--node-rank={node}", f"--nproc-per-node={ranks}", rank.__file__, order.folder / "order"]
            with log.open("a") as output:
                launchers.append(subprocess.Popen(command + own, env=environ, stdout=output, stderr=output))
        end = time.monotonic() + _GIVE_UP_SECONDS
        statuses = [launcher.wait(end - time.monotonic()) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()
            launcher.wait()
    return log.read_text() if any(statuses) else None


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
