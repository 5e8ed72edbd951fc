"""A group of ranks, as users see it."""

from typing import Any

import torch

from ..common.arguments import check_choice, check_int
from .exchange.broadcast import broadcast
from .exchange.channel import Channel
from .exchange.reduce import OPERATIONS, combine


class Group:
    """A set of ranks that work together, with collective operations that check that they are in step.

    Get one from `world` or `local`, and do not construct it yourself. Every rank of the group must make
    the same calls in the same order, or all of them get an `OutOfStepError`.

    The operations take None, numbers, strings, bytes, numeric NumPy arrays, tensors of any dtype and shape,
    and lists, tuples and dicts of these. Nothing is pickled, so any other object raises TypeError. The
    input is never changed. A tensor that was sent from an accelerator arrives on `device`, and any other
    on the CPU. All data goes through host memory, so the operations suit results and decisions, and are
    too slow for gradients.

    Everything in instep that communicates takes a ``group`` argument. That may be a `Group`, a torch
    process group, a one-dimensional ``DeviceMesh`` or a Horovod process set. The default, None, stands for
    `world` and is looked up at each use. So metrics and handlers can be built before the job starts, and
    keep working if the process group is destroyed and created again.

    Example:
        >>> from instep.distributed import launch, world
        >>> launch(lambda: world().all_gather(10 * world().rank), backend="threads", nprocs=2)
        [[0, 10], [0, 10]]
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @property
    def rank(self) -> int:
        """This rank's number in the group, from 0 to ``size - 1``."""
        return self._channel.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self._channel.size

    @property
    def local_rank(self) -> int:
        """This rank's number among the ranks on its machine.

        Under torch.distributed it is ``LOCAL_RANK``. If that is not set, it is the local rank from the srun
        or mpirun that started this rank, or else the rank modulo the number of GPUs.
        """
        return self._channel.backend.local_rank

    @property
    def device(self) -> torch.device:
        """The device on which this rank computes: its GPU or XLA device, or else the CPU.

        In a Gloo job it is the CPU, even on a machine with GPUs.
        """
        return self._channel.backend.device

    @property
    def backend(self) -> str:
        """The name of the backend.

        It is "threads", "horovod", "xla", or that of the torch process group, such as "gloo" or "nccl".
        It is "single" for `local`, and outside a job.
        """
        return self._channel.backend.name

    def all_gather(self, value: Any) -> list[Any]:
        """Returns a list of every rank's value, in rank order. The values may differ in type and shape."""
        return self._channel.gather("all_gather", value)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """Combines the values of all ranks element by element, and returns the result on each.

        It gathers the values and then combines them in rank order, so every rank gets the same bits. Each
        rank therefore needs the memory for all ranks' values.

        Args:
            value: A number, a tensor, or lists and dicts of them. The structure, and each tensor's shape
                and dtype, must be the same on all ranks, or they raise `MismatchError`.
            op: "sum", "mean", "prod", "min" or "max". For integer tensors a sum or product is int64, and a
                mean is float64. Any other result keeps the tensor's dtype.
        """
        check_choice("op", op, OPERATIONS)
        return combine(self._channel.gather(f"all_reduce(op={op!r})", value), op)

    def broadcast(self, value: Any = None, src: int = 0) -> Any:
        """Returns one rank's value on all ranks.

        Args:
            value: The value to send. It is ignored on the other ranks, which may leave it out.
            src: The rank of this group that sends.
        """
        if check_int("src", src, minimum=0) >= self.size:
            raise ValueError(f"src must be a rank from 0 to {self.size - 1}, got {src}")
        return broadcast(self._channel, f"broadcast(src={src})", value, src)

    def barrier(self) -> None:
        """Waits until every rank of the group has called it."""
        self._channel.gather("barrier")

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, backend={self.backend!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self
