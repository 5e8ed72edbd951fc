"""Accelerators: which one a rank has, and its random generator. Nothing here starts one."""

from typing import Any

import torch


def default_device(local_rank: int | None = None, kind: str = "cuda") -> torch.device:
    """This rank's GPU, if there are any. Without a ``local_rank``, the one that the process has picked."""
    if not (count := device_count(kind)):
        return torch.device("cpu")
    return torch.device(kind, picked_index(kind) if local_rank is None else local_rank % count)


def device_count(kind: str) -> int:
    module = _module(kind)
    return module.device_count() if module is not None and module.is_available() else 0


def picked_index(kind: str) -> int:
    # Picking a device starts its runtime, and so would asking for the current one.
    return _module(kind).current_device() if _is_started(kind) else 0


def generator_state(device: torch.device) -> Any:
    """None for the CPU, and where nothing can have drawn from the generator yet."""
    return _module(device.type).get_rng_state(device) if _is_started(device.type) else None


def set_generator_state(device: torch.device, state: Any) -> None:
    if state is not None and (module := _module(device.type)) is not None:
        module.set_rng_state(state, device)


def _is_started(kind: str) -> bool:
    module = _module(kind)
    # One that cannot tell, such as MPS, has nothing to start.
    return module is not None and getattr(module, "is_initialized", module.is_available)()


def _module(kind: str) -> Any:
    """Such as ``torch.cuda`` or ``torch.xpu``. XLA's generator belongs to its backend."""
    return None if kind in ("cpu", "meta", "xla") else getattr(torch, kind, None)
