"""Keeps a DistributedDataParallel right when the parameters that train change.

DDP's reducer averages the parameters that trained when it was built, and insists on all of them.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ParameterList
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, SparseAdam

from ..backends.base import Backend
from ..backends.gradients import Averaging, sparse_parameters
from ..exchange.wire import digest
from .backward import BackwardWatch
from .no_sync import ForwardHook
from .parameters import SharedParameters, can_train, training_only


class DdpWatch(BackwardWatch):
    """Gives DDP a new reducer when it needs one, and averages the parameters that it leaves."""

    def __init__(self, shared: SharedParameters, averaging: Averaging, backend: Backend) -> None:
        super().__init__(shared)
        self._averaging, self._backend = averaging, backend
        # The reducer's parameters, in its order, with the dtypes that it was built for.
        self._reduced: dict[Tensor, torch.dtype] = {}
        self._must_stay_sparse: set[Tensor] = set()
        self._tables: set[Tensor] = set()
        self._adapted_to: object = None
        # Not the reducer's: sparse ones, and those just frozen, which may still hold or get a gradient.
        self._sparse: set[Tensor] = set()
        self._dropped: set[Tensor] = set()
        # A forward pass has told the reducer to average the next backward pass, and these gradients of it.
        self._is_armed = False
        self._awaited: set[Tensor] = set()
        # The model has been called outside no_sync since the last step, so all ranks are training with it.
        self._syncs = False
        matters = averaging.find_unused_parameters and backend.size > 1
        self._restored = _RestoredGradients(shared.of_model if matters else (), averaging)

    def wrap(self, model: Module, optimizer: Optimizer) -> DistributedDataParallel:
        self._averager = self._backend.averager(model, self._averaging)
        if isinstance(optimizer, SparseAdam):
            self._must_stay_sparse = {each for group in optimizer.param_groups for each in group["params"]}
        wanted = self._for_the_reducer(model)
        # DDP refuses a model in which nothing trains.
        with training_only(wanted or set(filter(can_train, self._shared.of_model)), self._shared.of_model):
            ddp = self._backend.ddp(model, self._averaging, init_sync=True)
        self._ddp, self._reduced = weakref.ref(ddp), wanted
        if not wanted:
            self._replace_reducer(ddp, wanted)
        ddp.register_forward_pre_hook(ForwardHook(self._before_forward))
        self.watch(optimizer)
        return ddp

    def _before_forward(self) -> None:
        ddp: Any = self._ddp()
        self._syncs = ddp.require_backward_grad_sync or self._is_armed
        if torch.is_grad_enabled():
            self._restored.look()
            if ddp.require_backward_grad_sync:
                self._arm(ddp)

    def _arm(self, ddp: Any) -> None:
        self._follow()
        unseen = self._restored.take_unaveraged()
        self._unaveraged |= unseen
        # An earlier forward pass may still be waiting for its backward pass.
        dropped = self._dropped if self._is_armed else set()
        if self._adapted_to != self._shared.state:
            self._adapted_to = self._shared.state
            wanted = self._for_the_reducer(ddp.module)
            self._sparse = {each for each in self._shared.of_model if each.requires_grad} - wanted.keys()
            if not self._reducer_suits(ddp, wanted):
                dropped = (dropped | self._reduced.keys()) - wanted.keys()
                self._replace_reducer(ddp, wanted)
                unseen = self._unaveraged
        if unseen and ddp.find_unused_parameters:
            self._show_to_reducer(ddp, unseen)
        self._is_armed, self._awaited, self._dropped = True, set(self._reduced), dropped

    def _reducer_suits(self, ddp: Any, wanted: dict[Tensor, torch.dtype]) -> bool:
        # Freezing all of a model for a while, as GANs do at each step, needs no new reducer.
        may_be_fewer = not wanted or ddp.find_unused_parameters
        return wanted.items() <= self._reduced.items() and (may_be_fewer or len(wanted) == len(self._reduced))

    def _show_to_reducer(self, ddp: Any, parameters: set[Tensor]) -> None:
        """It skips an unused parameter, unless it has seen an earlier pass give that a gradient."""
        for place, parameter in enumerate(self._reduced):
            if parameter in parameters and parameter.grad is not None:
                ddp.reducer._autograd_hook(place)

    def _for_the_reducer(self, model: Module) -> dict[Tensor, torch.dtype]:
        """It takes sparse gradients only of tables, on Gloo, without a hook, and if every rank has them."""
        self._tables = sparse_parameters(model)
        is_plain = not (self._averaging.reproducible or self._averaging.find_unused_parameters)
        if is_plain and self._backend.name == "gloo":
            sparse = self._must_stay_sparse - self._tables
        else:
            sparse = self._must_stay_sparse | self._tables
        trained = (each for each in self._shared.of_model if each.requires_grad)
        return {each: each.dtype for each in trained if each not in sparse}

    def _replace_reducer(self, ddp: Any, wanted: dict[Tensor, torch.dtype]) -> None:
        module = ddp.module if wanted else ParameterList([torch.zeros(1, device=ddp.device)])
        averaging = self._averaging._replace(
            reproducible=False, find_unused_parameters=ddp.find_unused_parameters
        )
        ddp._remove_autograd_hooks()
        with training_only(wanted, among=self._shared.of_model):
            donor = self._backend.ddp(module, averaging, init_sync=False)
        for hook, state in ddp._comm_hooks:
            donor.register_comm_hook(state, hook)
        ddp.reducer, ddp.logger, self._reduced = donor.reducer, donor.logger, wanted

    def _hook(self) -> Callable[[Tensor], None]:
        """The wrapper and the optimizer own this object, so that it goes when they do."""
        method = weakref.WeakMethod(self._on_gradient)
        return lambda parameter: on_gradient(parameter) if (on_gradient := method()) else None

    def _begin(self) -> None:
        if self._is_armed:
            self._is_armed = False
            self._unaveraged -= self._reduced.keys()

    def _arrived(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        # The reducer has kept room for a dense gradient, unless it knew better.
        if gradient is not None and gradient.is_sparse and parameter in self._reduced.keys() - self._tables:
            parameter.grad = gradient.to_dense()
        if parameter in self._awaited:
            self._awaited.remove(parameter)
        else:
            self._unaveraged.add(parameter)

    def _end(self) -> None:
        if self._backend.size == 1 or not self._syncs:
            return
        chosen = self._sparse | self._dropped | {each for each in self._shared.others if each.requires_grad}
        left = {each: number for each, number in self._shared.numbers.items() if chosen and each in chosen}
        if left:
            self._averager.finish(left)
            self._unaveraged -= left.keys()

    def _after_step(self, optimizer: Optimizer) -> None:
        self._syncs = self._is_armed
        if self._backend.size > 1:
            super()._after_step(optimizer)


class _RestoredGradients:
    """Those that are set between `parallelize` and the first forward pass, as a checkpoint's are."""

    def __init__(self, parameters: Iterable[Tensor], averaging: Averaging) -> None:
        self._gather = averaging.gather
        self._found = {parameter: parameter.grad for parameter in parameters}
        self._digests: dict[Tensor, str] = {}

    def look(self) -> None:
        for parameter, found in self._found.items():
            self._digests[parameter] = digest(None if parameter.grad is found else parameter.grad)
        self._found = {}

    def take_unaveraged(self) -> set[Tensor]:
        """Only the first call communicates. To average again what is alike could change its last bit."""
        own, self._digests = self._digests, {}
        if not own:
            return set()
        by_rank = self._gather(list(own.values()))
        return {each for each, *digests in zip(own, *by_rank, strict=True) if len(set(digests)) > 1}
