"""The life of a process that `Job` started."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from .main_thread import ThreadHost
from .outcomes import Outcome
from .pickling import load_call
from .registry import launcher_for


class Order(NamedTuple):
    """A call to make on each rank, and the parent's surroundings at the time."""

    call: bytes
    environ: Mapping[str, str]
    path: list[str]
    folder: str


def serve(connection: Connection, backend: str, environ: Mapping[str, str]) -> None:
    # In a process group of its own, a rank gets each signal once, and can be ended with its children.
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # DataLoader workers start as they would in the parent, and not as this process did.
    multiprocessing.set_start_method(None, force=True)
    _change_environ(dict(os.environ), environ)
    # A model's outputs change with the number of threads, so that must not depend on the world size.
    if "OMP_NUM_THREADS" not in environ:
        torch.set_num_threads(1)
    launcher = launcher_for(backend)
    launcher.join()

    sending = threading.Lock()

    def send(data: bytes) -> None:
        with sending:
            connection.send_bytes(data)

    def run_rank(call: bytes, become: Callable[[], None] = lambda: None) -> None:
        become()
        outcome = Outcome.of(lambda: load_call(call)(), lambda report: send(pickle.dumps(report))).to_bytes()
        sys.stdout.flush()
        sys.stderr.flush()
        send(outcome)

    while isinstance(order := connection.recv(), Order):
        _change_environ(environ, order.environ)
        environ, sys.path[:] = order.environ, order.path
        os.chdir(order.folder)
        if threads := launcher.threads():
            host = ThreadHost()
            for index, become in enumerate(threads):
                host.start(index, partial(run_rank, order.call, become))
            while host.running:
                host.serve()
        else:
            run_rank(order.call)
    if order == "leave":
        launcher.leave()


def _change_environ(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Applies only the changes, so that what a backend has set for itself stays."""
    for name in old.keys() - new.keys():
        os.environ.pop(name, None)
    os.environ.update(new.items() - old.items())


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive():
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
