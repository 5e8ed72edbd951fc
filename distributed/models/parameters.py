"""The parameters that ranks share, which may be frozen, unfrozen and added to as the job goes on."""

import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, zip_longest
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from ..backends.torch.dtensors import is_distributed_tensor
from ..exchange.wire import digest
from ..group import Group
from .agreement import check_alike, copy_from_rank_zero, describe

# For each parameter, how many of the models that went through `parallelize` hold it.
_holders = WeakTensorKeyDictionary()


class SharedParameters:
    """A model's parameters, and those of its optimizer that are in no parallel model, such as a loss's.

    Hooks on the parameters keep this alive, so it must not keep the model or the optimizer alive.
    """

    def __init__(self, model: Module, optimizer: Optimizer, group: Group) -> None:
        self._model, self._optimizer, self._group = weakref.ref(model), weakref.ref(optimizer), group
        self.of_model: dict[Tensor, str] = {}
        self.others: dict[Tensor, str] = {}
        self._each_ranks_own: set[Tensor] = set()
        self._untold: set[Tensor] = set()
        self._outside: list[Tensor] = []
        self._look()
        self._leave_what_differs(list(self.others), "parallelize")
        for parameter in self.of_model:
            _holders[parameter] = count_holders(parameter) + 1
        self._counter = count()
        self.numbers = {parameter: next(self._counter) for parameter in self.names}
        self.state = self._state()
        self._agreed = {self.state}

    @property
    def names(self) -> dict[Tensor, str]:
        return self.of_model | self.others

    def facts(self) -> dict[str, str]:
        return {
            f"parameter {place}": f"{name}, {describe(each)}, {'trains' if each.requires_grad else 'frozen'}"
            for place, (each, name) in enumerate(self.names.items())
        }

    def follow(self) -> bool:
        """Whether there was a change of a kind not seen before. Only then do the ranks communicate."""
        self._look()
        self._tell_of_what_is_left()
        self.state = self._state()
        if self.state in self._agreed:
            return False
        doing = "a change in which parameters train"
        self._leave_what_differs([each for each in self.others if each not in self.numbers], doing)
        self.state = state = self._state()
        check_alike(
            self.facts(), self._group, doing, "Freeze, unfreeze and add parameters on all ranks alike."
        )
        new = [parameter for parameter in self.names if parameter not in self.numbers]
        if new or len(state) != len(self.numbers):
            self._agreed.clear()
        self._agreed.add(state)
        self.numbers = {
            each: self.numbers[each] if each in self.numbers else next(self._counter) for each in self.names
        }
        if new and self._group.size > 1:
            # Writing to a parameter spoils a graph that holds it, so those that are alike are left.
            by_rank = self._group._channel.gather(doing, list(map(digest, new)))
            differing = [each for each, *digests in zip(new, *by_rank, strict=True) if len(set(digests)) > 1]
            copy_from_rank_zero(differing, self._group, doing)
        return True

    def has_new(self) -> bool:
        self._look()
        return any(parameter not in self.numbers for parameter in self.names)

    def _leave_what_differs(self, outside: list[Tensor], doing: str) -> None:
        """Outside the model, unequal values may be meant, as in a classifier that is split over the ranks."""
        if self._group.size == 1:
            return
        by_rank = self._group._channel.gather(doing, list(map(digest, outside)))
        is_alike = [len(set(digests)) == 1 for digests in zip_longest(*by_rank)]
        differing = {each for each, same in zip(outside, is_alike, strict=False) if not same}
        self._each_ranks_own |= differing
        self._untold |= differing
        self._look()

    def _tell_of_what_is_left(self) -> None:
        """Not before training, since another call of `parallelize` may be about to take them."""
        untold, self._untold = self._untold, set()
        if untold and any(each in untold and each not in _holders for each in self._outside):
            warnings.warn(
                "The optimizer has parameters that are not in the model and that differ between ranks, so "
                "parallelize leaves them to each rank and does not average their gradients. To share them, "
                "put them in the model or start them alike. Otherwise give them an optimizer of their own.",
                stacklevel=1,
            )

    def _look(self) -> None:
        """Ranks collect garbage at different times, so what is gone counts as it was last seen."""
        if (model := self._model()) is not None:
            self.of_model = {each: name for name, each in replicated(model, model.named_parameters())}
        if (optimizer := self._optimizer()) is not None:
            in_optimizer = (each for group in optimizer.param_groups for each in group["params"])
            self._outside = outside = [each for each in in_optimizer if each not in self.of_model]
            left_out = set(model.parameters()) if outside and model is not None else set()
            left_out |= self._each_ranks_own
            self.others = {
                each: "the optimizer's own"
                for each in outside
                if each not in left_out and each not in _holders and not is_distributed_tensor(each)
            }

    def _state(self) -> tuple[Any, ...]:
        return tuple((id(each), each.requires_grad, each.dtype) for each in chain(self.of_model, self.others))


def count_holders(parameter: Tensor) -> int:
    return _holders.get(parameter) or 0


def replicated(model: Module, named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Without those that the model tells DDP to leave to each rank."""
    own = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    return [(name.replace("_orig_mod.", ""), tensor) for name, tensor in named if name not in own]


def can_train(parameter: Tensor) -> bool:
    is_float = parameter.is_floating_point() or parameter.is_complex()
    return is_float and parameter.is_leaf and not parameter.is_inference()


@contextmanager
def training_only(chosen: Collection[Tensor], among: Iterable[Tensor]) -> Iterator[None]:
    """Within the block the chosen parameters require gradients, and the others do not."""
    flipped = [parameter for parameter in among if parameter.requires_grad != (parameter in chosen)]
    for parameter in flipped:
        parameter.requires_grad_(not parameter.requires_grad)
    try:
        yield
    finally:
        for parameter in flipped:
            parameter.requires_grad_(not parameter.requires_grad)
