"""What a backend supplies. Everything else is written once, above the backends."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .devices import generator_state, set_generator_state
from .gradients import Averager, Averaging

Pending = Callable[[float], np.ndarray | None]
"""An operation under way. Waits up to that many seconds, and gives the result or None."""


class TransportError(Exception):
    """The connection to some other rank broke."""


class Board(Protocol):
    """Notes beside the collectives, by which ranks learn who is missing and what the others assume.

    Both methods raise `TransportError` if the board is out of reach.
    """

    def post(self, topic: str, rank: int, text: str) -> None: ...

    def read(self, topic: str) -> dict[int, str]: ...


class Backend(ABC):
    """One rank's place in a group. Building one never communicates, and asks nothing of CUDA.

    The exchange starts an operation only once the one before it has finished.
    """

    name: str
    rank: int
    size: int
    local_rank: int
    device: torch.device
    board: Board | None = None
    shares_process = False
    """Ranks are threads, so torch's default generator and the signal handlers are common to them."""
    has_ddp = False
    """Models are wrapped by `ddp`, and `averager` serves the parameters that it leaves."""

    @abstractmethod
    def gather(self, data: np.ndarray) -> Pending:
        """Stacks one uint8 vector of the same length from each rank."""

    @abstractmethod
    def add(self, data: np.ndarray) -> Pending:
        """Sums one int64 vector of the same length from each rank. May overwrite ``data``."""

    def averager(self, model: Module, averaging: Averaging) -> Averager:
        """The means by which this model's gradients are averaged."""
        return Averager(averaging)

    def ddp(self, model: Module, averaging: Averaging, init_sync: bool) -> DistributedDataParallel:
        """With ``init_sync``, every rank starts from rank 0's weights. Without, it does not communicate."""
        raise TypeError(f"The {self.name} backend has no DistributedDataParallel")

    def end_step(self) -> None:  # noqa: B027
        """Lets a lazy device run what it has recorded."""

    def seed_device(self, seed: int | None) -> None:  # noqa: B027
        """Gives this rank's device a stream of its own, where ``torch.manual_seed`` does not."""

    def device_rng_state(self) -> Any:
        return generator_state(self.device)

    def set_device_rng_state(self, state: Any) -> None:
        set_generator_state(self.device, state)


class Launcher(ABC):
    """How the ranks of one backend are started on this machine."""

    def missing(self, nprocs: int) -> str | None:
        """Why that many ranks cannot run here, and what to do about it."""
        return None

    def default_nprocs(self) -> int:
        return 1

    @contextmanager
    def environments(self, nprocs: int) -> Iterator[list[Mapping[str, str]]]:
        """In the parent: the variables of each process to start. What they meet at lasts as long."""
        yield [{}]

    @abstractmethod
    def join(self) -> None:
        """In a rank's process: joins the job that the environment describes."""

    def threads(self) -> list[Callable[[], None]]:
        """Where ranks are threads: for each, the function that makes a new thread that rank."""
        return []

    def leave(self) -> None:  # noqa: B027
        """Undoes `join`, after a job that ended well."""


def loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
