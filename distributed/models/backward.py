"""Averages gradients as each backward pass ends, as DDP does, so that any optimizer or clipping sees it."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..backends.base import Backend
from ..backends.gradients import Averager
from .no_sync import NoSync
from .parameters import SharedParameters, can_train, count_holders, training_only


class BackwardWatch(ABC):
    """Sees each gradient arrive, also those of parameters that are frozen now or not there yet."""

    def __init__(self, shared: SharedParameters) -> None:
        self._shared = shared
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._backward_pass: int | None = None
        self._unaveraged: set[Tensor] = set()
        self._has_warned = False

    def watch(self, optimizer: Optimizer) -> None:
        self._hook_parameters()
        optimizer.register_step_post_hook(lambda optimizer, *_: self._after_step(optimizer))
        _after_adding_a_group(optimizer, self._welcome_new_parameters)

    def _begin(self) -> None:  # noqa: B027
        """A backward pass has reached its first parameter."""

    @abstractmethod
    def _arrived(self, parameter: Tensor) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    def _follow(self) -> None:
        if self._shared.follow():
            self._hook_parameters()

    def _welcome_new_parameters(self) -> None:
        """They start from rank 0's values, before any rank computes with its own."""
        if self._shared.has_new():
            self._follow()

    def _hook_parameters(self) -> None:
        for parameter in self._hooks.keys() - self._shared.numbers.keys():
            self._hooks.pop(parameter).remove()
        new = {each for each in self._shared.numbers if each not in self._hooks and can_train(each)}
        # torch refuses to hook a frozen parameter, but keeps the hooks of one that is frozen later.
        with training_only(new, among=new):
            self._hooks |= {each: each.register_post_accumulate_grad_hook(self._hook()) for each in new}

    def _hook(self) -> Callable[[Tensor], None]:
        return self._on_gradient

    def _on_gradient(self, parameter: Tensor) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass != self._backward_pass:
            self._backward_pass = backward_pass
            self._begin()
            torch.autograd.Variable._execution_engine.queue_callback(self._end)
        self._arrived(parameter)

    def _after_step(self, optimizer: Optimizer) -> None:
        if self._has_warned or not self._unaveraged:
            return
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            is_own = parameter in self._unaveraged and parameter.grad is not None
            # One that is in two models may have been averaged by the other.
            if is_own and parameter in self._shared.numbers and count_holders(parameter) < 2:
                self._has_warned = True
                warnings.warn(
                    "The optimizer stepped with a gradient that was not averaged "
                    f"({self._shared.names.get(parameter)}), so the ranks' weights now differ. Before each "
                    "step, make the last forward and backward pass outside no_sync(), with the model that "
                    "parallelize returned, and give each backward pass a forward pass of its own.",
                    stacklevel=1,
                )
                return


class PlainWatch(BackwardWatch):
    """For a model that is not wrapped."""

    def __init__(
        self, shared: SharedParameters, averager: Averager, no_sync: NoSync, backend: Backend
    ) -> None:
        super().__init__(shared)
        self._averager, self._no_sync, self._backend = averager, no_sync, backend

    def _arrived(self, parameter: Tensor) -> None:
        if self._no_sync.defers:
            self._unaveraged.add(parameter)
        # Any other may be averaged for another model too, and two sums must not write to it at once.
        elif parameter in self._shared.of_model and count_holders(parameter) == 1:
            self._averager.start(parameter, self._shared.numbers[parameter])

    def _end(self) -> None:
        if self._no_sync.defers:
            self._no_sync.note_backward()
            self._backend.end_step()
            return
        self._averager.end_backward()
        self._follow()
        self._averager.finish(self._shared.numbers)
        self._unaveraged.clear()


def _after_adding_a_group(optimizer: Optimizer, function: Callable[[], None]) -> None:
    """Optimizers have no hook for it. Like their other hooks, this one is left out of copies."""
    earlier, reference = vars(optimizer).get("add_param_group"), weakref.ref(optimizer)
    of_class: Any = type(optimizer).add_param_group

    def add_param_group(*args: Any, **kwargs: Any) -> Any:
        result = earlier(*args, **kwargs) if earlier else of_class(reference(), *args, **kwargs)
        function()
        return result

    vars(optimizer)["add_param_group"] = add_param_group
