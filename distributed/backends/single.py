"""One rank on its own."""

import numpy as np
import torch

from .base import Backend, Pending
from .devices import default_device


class SingleBackend(Backend):
    name = "single"
    rank = 0
    size = 1

    def __init__(self, job: Backend | None = None) -> None:
        """As one rank of a ``job``, it keeps its place there."""
        self._job = job

    @property
    def device(self) -> torch.device:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._job.device if self._job else default_device()

    @property
    def local_rank(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._job.local_rank if self._job else 0

    @property
    def job_ranks(self) -> list[int]:
        return [self._job.rank if self._job else 0]

    def gather(self, data: np.ndarray) -> Pending:
        return lambda seconds: data[None]

    def add(self, data: np.ndarray) -> Pending:
        return lambda seconds: data
