"""Real signals to a real process group, sent from outside it as a scheduler would."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="workers are protected only on Linux"),
]

SCRIPT = """
import multiprocessing, signal, sys

from instep.distributed import train_loader

NOTICES = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]

if __name__ == "__main__":
    for number in NOTICES:
        signal.signal(number, lambda *_: None)
    # As from Python 3.14.
    multiprocessing.set_start_method("forkserver")
    method = None if sys.argv[1] == "default" else sys.argv[1]
    batches = iter(train_loader(range(40), 2, num_workers=1, multiprocessing_context=method))
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    while sys.stdin.readline():
        print(sum(len(next(batches)) for _ in range(6)), flush=True)
    print(len(signal.pthread_sigmask(signal.SIG_BLOCK, [])), flush=True)
"""
NOTICES = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


@contextmanager
def started(folder, method):
    """A process with a live worker. For each line that it is sent, it loads more than was prefetched."""
    (folder / "job.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, folder / "job.py", method], start_new_session=True, **pipes
    ) as job:
        try:
            yield job, int(job.stdout.readline())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def load(job):
    print(file=job.stdin, flush=True)
    return job.stdout.readline().strip()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("method", ["fork", "spawn", "default"])
def test_workers_outlive_notices_but_not_their_parent(tmp_path, method):
    with started(tmp_path, method) as (job, worker):
        # The first round reaches a worker that may still be starting.
        for _ in range(2):
            for number in NOTICES:
                os.killpg(job.pid, number)
            assert load(job) == "12"
        job.stdin.close()
        assert job.wait(timeout=60) == 0
        assert job.stdout.read() == "0\n", "signals are left blocked in the parent"
        assert has_ended(worker)


def test_a_fork_server_is_left_as_it_was_with_a_warning(tmp_path, capfd):
    with started(tmp_path, "forkserver") as (job, worker):
        assert load(job) == "12"
        assert "SigBlk:\t0000000000000000" in Path(f"/proc/{worker}/status").read_text()
        job.stdin.close()
        assert job.wait(timeout=60) == 0
    assert "workers that a fork server starts die" in capfd.readouterr().err


def test_workers_end_when_their_parent_is_killed(tmp_path):
    with started(tmp_path, "fork") as (job, worker):
        assert load(job) == "12"
        job.kill()
        end = time.monotonic() + 60
        while not has_ended(worker):
            assert time.monotonic() < end
            time.sleep(0.05)
