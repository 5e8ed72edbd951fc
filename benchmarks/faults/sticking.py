"""Ways for a rank to be stuck for good. Each is one statement, so the line to be reported is known."""

import os
import threading
import time
from pathlib import Path


def _sleep():
    time.sleep(1e6)


def _wait_on_a_lock():
    threading.Event().wait()


def _read_an_empty_pipe():
    os.read(os.pipe()[0], 1)


WAYS = {"asleep": _sleep, "on a lock": _wait_on_a_lock, "on a pipe": _read_an_empty_pipe}


def place_of(way):
    """As a report gives it."""
    code = WAYS[way].__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno + 1} in {code.co_name}"
