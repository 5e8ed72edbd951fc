"""Gradient averaging for backends that have no means of their own, and when to run it."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch


class Averaging(NamedTuple):
    """What `parallelize` asks of a backend."""

    parameters: Sequence[torch.Tensor]
    gather: Callable[[Any], list[Any]]
    reproducible: bool
    find_unused_parameters: bool

    def in_rank_order(self) -> None:
        """Replaces each gradient by its mean over ranks, through the exchange, in an order that is fixed."""
        by_rank = self.gather([None if p.grad is None else p.grad.cpu() for p in self.parameters])
        for parameter, gradients in zip(self.parameters, zip(*by_rank, strict=True), strict=True):
            if present := [gradient for gradient in gradients if gradient is not None]:
                parameter.grad = (reduce(torch.add, present) / len(by_rank)).to(parameter.device)

    def after_backward(self, average: Callable[[], None]) -> None:
        """Averages as each backward pass ends, as DDP does, so that any optimizer or clipping sees it."""
        queued_for = None

        def queue_once(_: torch.Tensor) -> None:
            nonlocal queued_for
            backward_pass = torch._C._current_graph_task_id()
            if backward_pass != queued_for:
                queued_for = backward_pass
                torch.autograd.Variable._execution_engine.queue_callback(average)

        for parameter in self.parameters:
            parameter.register_post_accumulate_grad_hook(queue_once)
