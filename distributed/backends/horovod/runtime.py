"""Horovod's library: importing it, what it was built with, and hearing when it is shut down."""

import importlib
from collections.abc import Callable
from typing import Any

from ....common.optional import require

INSTALL = "scripts/build_horovod.sh (in instep's repository)"


def hvd() -> Any:
    return require("horovod.torch", feature="The horovod backend", install=INSTALL)


def horovod_has_mpi() -> bool:
    """False too where Horovod is missing, or does not load."""
    try:
        return bool(importlib.import_module("horovod.torch").mpi_built())
    except (ImportError, OSError, AttributeError):
        return False


class _Shutdowns:
    """Horovod keeps no sign that it has started again, which an elastic job does with other ranks."""

    def __init__(self) -> None:
        self.count = 0
        self._callbacks: list[Callable[[], None]] = []
        self._shut_down: Callable[[], None] | None = None

    def before_next(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self._shut_down is None:
            basics = hvd().mpi_ops._basics
            self._shut_down, basics.shutdown = basics.shutdown, self._on_shutdown

    def _on_shutdown(self) -> None:
        self.count += 1
        while self._callbacks:
            self._callbacks.pop()()
        if self._shut_down is not None:
            self._shut_down()


shutdowns = _Shutdowns()
