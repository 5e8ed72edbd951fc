"""Keeps a metric's work apart from the caller's autograd and torch.compile, at next to no cost."""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from .overrides import is_ours

_ENTRY_POINTS = ("reset", "update", "compute", "per_sample", "iteration_completed")


def without_grad(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Entering and leaving ``torch.no_grad()`` takes longer than many a whole update."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    torch._C._set_grad_enabled(False)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._set_grad_enabled(True)


def keep_from_compiler(cls: type) -> None:
    """Has torch.compile run our methods of that class, and all that they call, as they are.

    It would compile anew for each batch that is held, and its fused arithmetic has other bits. These are
    marks on the functions, since ``torch.compiler.disable`` imports the compiler and slows every call.
    """
    for method in map(vars(cls).get, _ENTRY_POINTS):
        while isinstance(method, FunctionType) and is_ours(method.__module__):
            # The first keeps it out of a caller's graph, and the second from getting a graph of its own.
            vars(method)["_torchdynamo_disable"] = True
            if wrapped := vars(method).get("__wrapped__"):
                # A decorator's code may also serve a user's method.
                method = wrapped
            else:
                _skip_frames_of(method)
                break


def _skip_frames_of(function: FunctionType) -> None:
    # This runs at import, which a later torch without these private names must not break.
    with suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame  # pyright: ignore[reportAttributeAccessIssue]
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
