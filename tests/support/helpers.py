"""Small things that many tests use, inside and outside the ranks."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

from instep.distributed import world
from instep.distributed.discovery import channel_of


def mine(by_rank, default=None):
    """This rank's entry. Ranks beyond the list get the default."""
    return by_rank[world().rank] if world().rank < len(by_rank) else default


def on_device(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(world().device)


def forked(workers, **options):
    """A loader's options. Only forks can use a test's own classes, and Python 3.14 has another default."""
    return {"num_workers": workers, "multiprocessing_context": "fork" if workers else None, **options}


def error_of(function, *args):
    """The type and text of what the call raises. Catching it inside a rank keeps the workers alive."""
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def exchanges_so_far():
    return channel_of(None)._exchanges


def wait_for(path, seconds=60):
    end = time.monotonic() + seconds
    while not path.exists():
        assert time.monotonic() < end, f"{path} did not appear"
        time.sleep(0.02)


def run_python(*arguments, **options):
    """Runs a new interpreter, on loopback, and returns what it printed."""
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PJRT_DEVICE": "CPU"} | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environ, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rise_in_memory(work):
    """In MiB, from the kernel's high-water mark."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def on_thread_counts(work, counts=(1, 2, 3)):
    """Its result on each number of threads. The work must leave the count as it found it."""
    before, results = torch.get_num_threads(), []
    try:
        for count in counts:
            torch.set_num_threads(count)
            results.append(work())
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    return results
