"""Gradients on XLA's replicas."""

from typing import Any

import torch
from torch import Tensor

from ..gradients import AllReduceAverager, Averager, Averaging, Numbered, gradients_of


class HostAverager(Averager):
    """The exchange takes gradients from the host, so the graph that makes them must run first."""

    def __init__(self, averaging: Averaging, xla: Any) -> None:
        super().__init__(averaging)
        self._xla = xla

    def end_backward(self) -> None:
        self._xla.sync()


class GraphAverager(AllReduceAverager):
    """An all-reduce inside the training graph."""

    def __init__(self, averaging: Averaging, xm: Any, size: int) -> None:
        super().__init__(averaging)
        self._xm, self._size = xm, size
        self._ranks_may_differ = averaging.find_unused_parameters

    def _count(self, flags: Tensor) -> Tensor:
        """Asking the others cuts the graph in two, so it is done only where the user says it is needed."""
        return torch.stack(self._gather(flags)).sum(0) if self._ranks_may_differ else flags

    def _can_reduce(self, parameter: Tensor) -> bool:
        return parameter.device.type == "xla"

    def _all_reduce(self, parameters: Numbered) -> None:
        if gradients := gradients_of(parameters):
            self._xm.all_reduce(self._xm.REDUCE_SUM, gradients, scale=1 / self._size)
