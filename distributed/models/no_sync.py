"""DDP's ``no_sync`` for a model that is not wrapped, in a form that copies of the model do without."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch.nn import Module
from torch.utils.hooks import RemovableHandle


class NoSync:
    """A model's ``no_sync``. As with DDP, a forward pass inside the block defers its backward pass.

    Its hook is on the model only from the block to the next pass outside, since a hook that stayed
    would keep TorchScript from compiling the model.
    """

    def __init__(self, model: Module) -> None:
        self._model = ref(model)
        self._open_blocks = 0
        self._forward_was_inside = False
        self._hook: RemovableHandle | None = None

    @staticmethod
    def of(model: Module) -> "NoSync":
        """The one that the model has from an earlier call, or else a new one, which it is given."""
        present = getattr(model, "no_sync", None)
        no_sync = present if isinstance(present, NoSync) else NoSync(model)
        offer_no_sync(model, no_sync)
        return no_sync

    @property
    def defers(self) -> bool:
        return self._open_blocks > 0 or self._forward_was_inside

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._hook is None and (model := self._model()) is not None:
            self._hook = _hook_if_possible(model, ForwardHook(self._note_forward))
        self._open_blocks += 1
        try:
            yield
        finally:
            self._open_blocks -= 1
            self._unhook_if_idle()

    def note_backward(self) -> None:
        self._forward_was_inside = False
        self._unhook_if_idle()

    def _note_forward(self) -> None:
        if torch.is_grad_enabled():
            self._forward_was_inside = self._open_blocks > 0
            self._unhook_if_idle()

    def _unhook_if_idle(self) -> None:
        if self._hook is not None and not self.defers:
            self._hook.remove()
            self._hook = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Nothing averages a copy's gradients, and its pickle opens without instep."""
        return partial, (nullcontext,)


class ForwardHook:
    """Calls a function before each forward pass. In a copy it does nothing."""

    def __init__(self, function: Callable[[], None] | None = None) -> None:
        self._function: Any = function and torch.compiler.disable(function)

    def __call__(self, model: Module, inputs: Any) -> None:
        if self._function is not None:
            self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        return ForwardHook, ()


def offer_no_sync(model: Module, no_sync: Callable[[], Any]) -> None:
    """A model keeps anything of that name that does something."""
    present = getattr(model, "no_sync", nullcontext)
    if getattr(present, "func", present) is nullcontext:
        vars(model)["no_sync"] = no_sync


def _hook_if_possible(model: Module, hook: ForwardHook) -> RemovableHandle | None:
    return None if isinstance(model, torch.jit.ScriptModule) else model.register_forward_pre_hook(hook)
