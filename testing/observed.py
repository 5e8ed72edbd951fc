"""Runs a test's function on one rank, noting its warnings and, if it gets stuck, its stack."""

import pickle
import threading
import traceback
import warnings
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..common.frames import current_frames
from ..distributed import world

Caught = list[tuple[type[Warning], str]]

_caught: ContextVar[Caught] = ContextVar("caught")


def run_observed(call: bytes, stacks: Path, timeout: float) -> tuple[Any, Caught]:
    # catch_warnings is not safe where ranks are threads.
    warnings.showwarning = _note_warning
    warnings.simplefilter("always")
    _caught.set(caught := [])
    # What an earlier test's loaders assumed is no concern of this one.
    world()._channel.assumptions.take()

    file, thread = stacks / str(world().rank), threading.get_ident()
    watchdog = threading.Timer(timeout, _write_stack, (file, thread))
    watchdog.daemon = True
    watchdog.start()
    try:
        return pickle.loads(call)(), caught
    finally:
        watchdog.cancel()
        if stacks.exists():
            file.write_text("  finished")


def _note_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if (caught := _caught.get(None)) is not None:
        caught.append((category, str(message)))


def _write_stack(file: Path, thread: int) -> None:
    file.write_text("".join(traceback.format_stack(current_frames()[thread])))
