"""Gradients through Horovod's all-reduce."""

import weakref
from typing import Any

import torch
from torch.nn import Module

from ..gradients import AllReduceAverager, Averaging, Numbered, sparse_parameters
from .runtime import hvd, shutdowns


class HorovodAverager(AllReduceAverager):
    """Sends each gradient as soon as it is ready."""

    def __init__(self, model: Module, averaging: Averaging, process_set: Any, prefix: str) -> None:
        super().__init__(averaging)
        self._hvd, self._model = hvd(), weakref.ref(model)
        self._process_set, self._prefix = process_set, prefix
        self._handles: dict[torch.Tensor, int] = {}
        self._shutdowns = shutdowns.count

    def start(self, parameter: torch.Tensor, number: int) -> None:
        if self._shutdowns != shutdowns.count:
            # An elastic job has started again, perhaps from the middle of a backward pass.
            self._shutdowns, self._handles = shutdowns.count, {}
        if parameter in self._handles:
            raise RuntimeError(
                "A gradient changed while Horovod was averaging it. If its parameter is used both inside "
                "and outside activation checkpointing, pass use_reentrant=False to that."
            )
        gradient = parameter.grad
        if gradient is not None and not gradient.is_sparse and self._can_reduce(parameter):
            self._handles[parameter] = self._hvd.allreduce_async_(
                gradient.contiguous(), name=f"{self._prefix}.{number}", process_set=self._process_set
            )

    def finish(self, parameters: Numbered) -> None:
        super().finish(parameters)
        # As Horovod's own optimizer does, with the model's parameters that no rank used.
        unused = {each for each in parameters if each.requires_grad and each.grad is None}
        if unused and (model := self._model()) is not None:
            for parameter in unused.intersection(model.parameters()) - sparse_parameters(model):
                parameter.grad = torch.zeros_like(parameter)

    def _count(self, flags: torch.Tensor) -> torch.Tensor:
        name = f"{self._prefix}.count"
        return self._hvd.allreduce_(flags, name=name, op=self._hvd.Sum, process_set=self._process_set)

    def _can_reduce(self, parameter: torch.Tensor) -> bool:
        return parameter.dtype in (torch.float16, torch.float32, torch.float64)

    def _all_reduce(self, parameters: Numbered) -> None:
        for parameter, number in parameters.items():
            if parameter not in self._handles:
                self.start(parameter, number)
        while self._handles:
            parameter, handle = self._handles.popitem()
            mean = self._hvd.synchronize(handle)
            if parameter.grad is not None and mean is not parameter.grad:
                parameter.grad.copy_(mean)
