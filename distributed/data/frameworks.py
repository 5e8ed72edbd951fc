"""What can be seen of the loop that updates a metric, where accelerate or Lightning runs it, and no Engine.

Neither library is imported here. If a release of theirs changes what is looked at, only a warning is lost.
"""

import sys
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .padding import shuffles

_LIGHTNINGS_LOOPS = ("lightning.pytorch.loops.evaluation_loop", "pytorch_lightning.loops.evaluation_loop")


class Loop(NamedTuple):
    """A loop of one of those libraries.

    Attributes:
        loader: What it evaluates, if that is known and will be read to its end.
        is_sanity_check: It is the short validation that Lightning makes before training.
    """

    loader: Any = None
    is_sanity_check: bool = False


def current_loop() -> Loop | None:
    return _lightnings_loop() or _accelerates_loop()


def _lightnings_loop() -> Loop | None:
    if not any(name in sys.modules for name in _LIGHTNINGS_LOOPS):
        return None
    # Lightning keeps no record of the trainer that is running, so only the stack leads to it.
    frame = sys._getframe()
    while frame.f_globals.get("__name__") not in _LIGHTNINGS_LOOPS:
        if (frame := frame.f_back) is None:
            return None
    with suppress(AttributeError, LookupError, NotImplementedError, TypeError):
        loop, index = frame.f_locals["self"], frame.f_locals.get("dataloader_idx", 0)
        if loop.trainer.sanity_checking:
            return Loop(is_sanity_check=True)
        loader = loop._combined_loader.flattened[index]
        return Loop(loader if loop.max_batches[index] >= len(loader) else None)
    return Loop()


def _accelerates_loop() -> Loop | None:
    if (loop := _accelerates_innermost_loop()) is None:
        return None
    # accelerate wraps the batch sampler in one of its own.
    holders = loop.loader, getattr(loop.loader, "batch_sampler", None)
    # In training, padding does no harm.
    return Loop() if torch.is_grad_enabled() or any(map(shuffles, holders)) else loop


def unfinished_loader() -> Any:
    """The loader of accelerate's whose loop is under way or was left early, and so has padded nothing yet.

    That includes the training loader, while a validation runs in the middle of an epoch.
    """
    loop = _accelerates_innermost_loop()
    return None if loop is None or getattr(loop.loader, "end_of_dataloader", True) else loop.loader


def _accelerates_innermost_loop() -> Loop | None:
    """None unless the process uses accelerate."""
    state: Any = sys.modules.get("accelerate.state")
    with suppress(AttributeError):
        if state is not None and state.is_initialized():
            return Loop(state.GradientState().active_dataloader)
    return None
