"""Gradient averaging for backends that have no means of their own, and when to run it."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch.optim import Optimizer

Averager = Callable[[], None]


def trained_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def average_in_rank_order(optimizer: Optimizer, gather: Callable[[Any], list[Any]]) -> None:
    """Replaces each gradient by its mean over ranks, summed in an order that never changes."""
    parameters = trained_parameters(optimizer)
    by_rank = gather([None if p.grad is None else p.grad.cpu() for p in parameters])
    for parameter, gradients in zip(parameters, zip(*by_rank, strict=True), strict=True):
        if present := [gradient for gradient in gradients if gradient is not None]:
            parameter.grad = (reduce(torch.add, present) / len(by_rank)).to(parameter.device)


def after_backward(optimizer: Optimizer, average: Averager) -> None:
    """Averages as each backward pass ends, as DDP does, so that clipping sees the common gradient."""
    queued_for = None

    def queue_once(_: torch.Tensor) -> None:
        nonlocal queued_for
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass != queued_for:
            queued_for = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(average)

    for parameter in trained_parameters(optimizer):
        parameter.register_post_accumulate_grad_hook(queue_once)
