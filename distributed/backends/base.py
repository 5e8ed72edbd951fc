"""What a backend supplies. Everything else is written once, above the backends."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ..errors import RankLostError
from .board import Board
from .devices import generator_state, set_generator_state
from .gradients import Averager, Averaging
from .waits import JOB, Wait

Pending = Callable[[float], np.ndarray | None]
"""An operation under way. Waits up to that many seconds, and gives the result or None."""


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
    key = JOB
    """Tells this group from the job's others, and is the same on all its ranks."""
    is_closed = False
    """The group has been destroyed."""
    shares_process = False
    """Ranks are threads, so torch's default generator and the signal handlers are common to them."""
    has_ddp = False
    """Models are wrapped by `ddp`, and `averager` serves the parameters that it leaves."""

    @property
    def job(self) -> "Backend":
        """This rank's place among all ranks."""
        return self

    @property
    def job_ranks(self) -> Sequence[int]:
        """For each rank of a process group, or for a rank alone, its number in the whole job."""
        return range(self.size)

    @abstractmethod
    def gather(self, data: np.ndarray) -> Pending:
        """Stacks one uint8 vector of the same length from each rank."""

    @abstractmethod
    def add(self, data: np.ndarray) -> Pending:
        """Sums one int64 vector of the same length from each rank. May overwrite ``data``."""

    def collectives_started(self) -> dict[str, int]:
        """How many, by the key of each group that this rank is in. The exchange's do not count."""
        return {JOB: 0}

    def wait_of(self, frame: FrameType, is_idle: bool) -> Wait | None:
        """The collective in which the thread with that innermost frame waits. Another thread asks.

        An idle thread has used next to no CPU time since it was last looked at.
        """
        return None

    def connection_advice(self) -> str:
        """A line to add to an error, while the ranks have met but are not connected."""
        return ""

    def lost_error(self, text: str) -> RankLostError:
        return RankLostError(text)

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
