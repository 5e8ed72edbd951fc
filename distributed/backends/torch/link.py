"""The Gloo communicator that belongs to the exchange alone."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..base import Pending, TransportError

# The exchange keeps the deadline itself. Gloo's own would destroy the communicator.
_NEVER = timedelta(days=20)


class Link:
    """The private communicator and the board, both on the job's store. It connects in the background."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        # A store can outlive its process group, so each use of it gets keys of its own.
        prefix = f"instep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        generation = store.add(f"{prefix}/opened/{rank}", 1)
        self.store: Any = dist.PrefixStore(f"{prefix}/{generation}", store)
        self._gloo: Future[Any] = Future()
        self._work: Any = None
        self._closed = False
        threading.Thread(target=self._connect, args=(rank, size), name="instep-connect", daemon=True).start()

    def _connect(self, rank: int, size: int) -> None:
        try:
            store = self.store.clone()
            store.add("arrived", 1)
            pause = 0.001
            while store.add("arrived", 0) < size:
                if self._closed:
                    return
                time.sleep(pause)
                pause = min(2 * pause, 0.2)
            self._gloo.set_result(dist.ProcessGroupGloo(store, rank, size, _NEVER))  # type: ignore[call-arg]
        except RuntimeError as error:
            self._gloo.set_exception(error)

    def start(self, operation: Callable[[Any], Any], result: np.ndarray) -> Pending:
        self._work = None

        def pending(seconds: float) -> np.ndarray | None:
            if self._work is None:
                if not self._gloo.done() and not wait([self._gloo], seconds).done:
                    return None
                # Gloo's threads cannot write to tensors that were made in inference mode.
                with as_transport_error(), torch.inference_mode(False):
                    self._work = operation(self._gloo.result())
            return result if _finished(self._work, seconds) else None

        return pending

    def close(self) -> None:
        self._closed = True
        if self._work is not None and not self._work.is_completed():
            # Gloo's destructor would wait for the unfinished work, and the process would never exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._gloo.result(), self._work)))


def _finished(work: Any, seconds: float) -> bool:
    try:
        return work.wait(timedelta(seconds=max(seconds, 0.001)))
    except RuntimeError:
        if not work.is_completed():
            return False
    with as_transport_error():
        return work.wait()


@contextmanager
def as_transport_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TransportError(str(error).partition("\n")[0]) from error
