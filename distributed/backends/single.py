"""One rank on its own."""

import numpy as np
import torch

from .base import Backend, Pending


class SingleBackend(Backend):
    name = "single"
    rank = 0
    size = 1

    def __init__(self, device: torch.device, local_rank: int = 0) -> None:
        self.device = device
        self.local_rank = local_rank

    def gather(self, data: np.ndarray) -> Pending:
        return lambda seconds: data[None]

    def add(self, data: np.ndarray) -> Pending:
        return lambda seconds: data
