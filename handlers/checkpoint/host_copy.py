"""Copies of tensors in the host's memory. Tensors that share their memory get one copy."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

Copier = Callable[[torch.Tensor], torch.Tensor]

_COPYING_THREADS = 4
_BYTES_WORTH_A_THREAD = 1 << 20


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights, of which a ``state_dict`` gives a new tensor under each name."""
    if not is_dense(tensor) or tensor.device.type in ("meta", "xla") or not tensor.data_ptr():
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def once_each(copy: Copier) -> Copier:
    # The originals are held, so that no later tensor can take the address of one.
    done: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def copy_once(tensor: torch.Tensor) -> torch.Tensor:
        if (key := memory_of(tensor)) not in done:
            done[key] = tensor, copy(tensor)
        return done[key][1]

    return copy_once


class Buffers:
    """Memory that each background save copies into. Touching new memory would take longer than the copy."""

    def __init__(self) -> None:
        self._used: dict[Hashable, list[torch.Tensor]] = {}

    @contextmanager
    def copier(self) -> Iterator[Copier]:
        """The copies are complete when the block ends. They overwrite those of the last block."""
        free, self._used = self._used, {}
        under_way: list[Future[Any]] = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach()
            # empty_like of an XLA tensor has no memory that could be saved.
            if type(tensor) is not torch.Tensor or not is_dense(tensor) or tensor.device.type == "xla":
                return tensor.to("cpu", copy=True)
            kind = tensor.dtype, tensor.shape, tensor.stride()
            # One that was made in inference mode could not be used again outside it.
            with torch.inference_mode(False):
                buffer = free[kind].pop() if free.get(kind) else torch.empty_like(tensor, device="cpu")
            self._used.setdefault(kind, []).append(buffer)
            # A device's copy must stay on this thread's stream.
            if tensor.is_cpu and tensor.nbytes >= _BYTES_WORTH_A_THREAD and torch.get_num_threads() == 1:
                under_way.append(pool.submit(buffer.copy_, tensor))
                return buffer
            return buffer.copy_(tensor)

        # Launchers leave torch one thread for each rank, which cannot use all of the memory's speed.
        with ThreadPoolExecutor(_COPYING_THREADS) as pool:
            yield once_each(copy)
        for each in under_way:
            each.result()


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
