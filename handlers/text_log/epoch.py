"""The steps, time and mean outputs of one epoch."""

import time
from collections import defaultdict
from typing import Any

import torch

from ..engine.outputs import known_to_this_rank, numbers_in

# Not every device has float64, and a longer sum in float32 would lose digits that are shown.
_MOST_TERMS_ON_THE_DEVICE = 1000


class Epoch:
    """`end` sets the ``means``, and the ``seconds``, in which validations do not count."""

    def __init__(self, number: int) -> None:
        self.number, self.steps, self.seconds = number, 0, 0.0
        self.means: dict[str, float] = {}
        self._started_at = time.monotonic()
        self._totals: dict[str, _Total] = defaultdict(_Total)

    def add_step(self, output: Any) -> None:
        self.steps += 1
        for name, number in known_to_this_rank(numbers_in(output)).items():
            self._totals[name].add(number)

    def leave_out(self, seconds: float) -> None:
        self._started_at += seconds

    def end(self) -> None:
        # Reading waits for the device, whose work is part of the time.
        self.means = {name: total.read() / total.count for name, total in self._totals.items()}
        self.seconds = max(time.monotonic() - self._started_at, 0.0)


class _Total:
    """Tensors are added up where they are, so that a step does not wait for its device."""

    def __init__(self) -> None:
        self.count = 0
        self._on_host = 0.0
        self._on_device: torch.Tensor | None = None

    def add(self, number: Any) -> None:
        self.count += 1
        if not isinstance(number, torch.Tensor):
            self._on_host += float(number)
            return
        term = number.detach().to(torch.promote_types(number.dtype, torch.float32))
        # A new tensor, also for the first term: the step may write into its own again.
        self._on_device = term + (0 if self._on_device is None else self._on_device.to(term.device))
        if self.count % _MOST_TERMS_ON_THE_DEVICE == 0:
            self.read()

    def read(self) -> float:
        if self._on_device is not None:
            self._on_host, self._on_device = self._on_host + self._on_device.item(), None
        return self._on_host
