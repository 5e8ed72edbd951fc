"""Copies of tensors in the host's memory. Tensors that share their memory get one copy."""

from collections.abc import Callable, Hashable

import torch

Copier = Callable[[torch.Tensor], torch.Tensor]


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

    def copier(self) -> Copier:
        """It overwrites the copies that the last one made, and lets go of those that it does not need."""
        free, self._used = self._used, {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach()
            if type(tensor) is not torch.Tensor or not is_dense(tensor):
                return tensor.to("cpu", copy=True)
            kind = tensor.dtype, tensor.shape, tensor.stride()
            # One that was made in inference mode could not be used again outside it.
            with torch.inference_mode(False):
                buffer = free[kind].pop() if free.get(kind) else torch.empty_like(tensor, device="cpu")
            self._used.setdefault(kind, []).append(buffer)
            return buffer.copy_(tensor)

        return once_each(copy)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
