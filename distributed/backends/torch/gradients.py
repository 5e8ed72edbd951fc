"""Gradients through the user's process group."""

from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..gradients import AllReduceAverager, Averaging, Numbered, gradients_of


class ProcessGroupAverager(AllReduceAverager):
    """For the parameters that DistributedDataParallel does not average."""

    def __init__(self, averaging: Averaging, group: Any, device: torch.device) -> None:
        super().__init__(averaging)
        self._group, self._device = group, device

    def _count(self, flags: Tensor) -> Tensor:
        flags = flags.to(self._device)
        dist.all_reduce(flags, group=self._group())
        return flags

    def _can_reduce(self, parameter: Tensor) -> bool:
        return parameter.device == self._device

    def _all_reduce(self, parameters: Numbered) -> None:
        group, gradients = self._group(), gradients_of(parameters)
        for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
            alike = [gradient for gradient in gradients if gradient.dtype == dtype]
            flat = torch.cat([gradient.detach().flatten() for gradient in alike]).div_(group.size())
            dist.all_reduce(flat, group=group)
            for gradient, mean in zip(alike, flat.split([each.numel() for each in alike]), strict=True):
                gradient.detach().copy_(mean.view(gradient.shape))


class HookState:
    """DDP copies its hooks' states with the model, and a process group cannot be copied."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __reduce__(self) -> tuple[Any, ...]:
        return HookState, (None,)


def average_bucket_in_rank_order(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A ring all-reduce sums each element in an order that depends on its place in the bucket."""
    own, size = bucket.buffer(), state.group.size()
    length, dtype = own.numel(), own.dtype
    gathered = _all_gather_single(own.new_empty(size * length), own, group=state.group, async_op=True)

    def mean(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        # This may run on another CUDA stream, for which the future keeps only its own value alive.
        # That is the one tensor on NCCL, and a view of it for each rank on Gloo. Complex ones come as real.
        parts = (part for tensor in done.value() for part in tensor.flatten().view(dtype).split(length))
        return reduce(torch.add, parts) / size

    return gathered.get_future().then(mean)


def _all_gather_single(output: Tensor, own: Tensor, **options: Any) -> Any:
    """Newer versions of torch warn of the older name."""
    gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(output, own, **options)
