"""A group of ranks, as users see it."""

from typing import Any

import torch

from ..common.arguments import check_choice, check_int
from .exchange.broadcast import broadcast
from .exchange.channel import Channel
from .exchange.reduce import OPERATIONS, combine


class Group:
    """Ranks that work together. `world()` and `local()` return one.

    Every rank of the group must make the same calls in the same order, or all get an `OutOfStepError`.
    Values are numbers, strings, tensors of any dtype and shape, and lists and dicts of them. Inputs
    are never changed. A tensor from an accelerator arrives on `device`, any other on the CPU.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @property
    def rank(self) -> int:
        return self._channel.rank

    @property
    def size(self) -> int:
        return self._channel.size

    @property
    def local_rank(self) -> int:
        """This rank's place among those on its machine."""
        return self._channel.backend.local_rank

    @property
    def device(self) -> torch.device:
        return self._channel.backend.device

    @property
    def backend(self) -> str:
        """One of "single", "threads", "horovod", "xla", or the process group's, such as "gloo" or "nccl"."""
        return self._channel.backend.name

    def all_gather(self, value: Any) -> list[Any]:
        """Returns each rank's value, in a list by rank."""
        return self._channel.gather("all_gather", value)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """Combines the ranks' values, element by element: "sum", "mean", "prod", "min" or "max"."""
        check_choice("op", op, OPERATIONS)
        return combine(self._channel.gather(f"all_reduce(op={op!r})", value), op)

    def broadcast(self, value: Any = None, src: int = 0) -> Any:
        """Returns the value of rank ``src``. What the others pass is ignored."""
        if check_int("src", src, minimum=0) >= self.size:
            raise ValueError(f"src must be a rank from 0 to {self.size - 1}, got {src}")
        return broadcast(self._channel, f"broadcast(src={src})", value, src)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._channel.gather("barrier")

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, backend={self.backend!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self
