"""Buffers updates, and folds many at once. For small batches, calling torch is most of the cost.

To *fold* batches is to join them, call the metric's ``terms``, and add those to its state. This is also the
one place that guards against autograd, autocast, inference mode and reused buffers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch

from ...distributed.data.repeats import current_repeats
from ...distributed.discovery import GroupLike
from ...distributed.errors import describe_error
from ..kernels.loading import load_if_large
from ..statistics import Statistic
from ..transfers import to_device
from .holding import WITHOUT_FLOAT64, Holding, holding_for
from .inputs import Batch, Inputs
from .numbers import Numbers, columns_of
from .overrides import overrides, terms_can_wait
from .own_samples import NOTHING, own_samples
from .state import State

_PLAIN = (torch.Tensor, float, int)
_form_of = attrgetter("shape", "dtype", "device")

Unpacked = Numbers | tuple[torch.Tensor, ...]


class Reader(Protocol):
    """A metric, as its feed sees it."""

    inputs: Inputs
    _group: GroupLike
    _rank_state: State
    _takes_common_terms: bool

    def terms(self, batch: Any) -> Mapping[str, Statistic]: ...

    def _check_layout(self, layout: str) -> None: ...

    def _name_in_reports(self) -> str: ...


class Feed:
    """Carries updates into one metric, or into the members of a group that have equal inputs and ranks."""

    def __init__(self, inputs: Inputs, readers: list[Reader]) -> None:
        self._inputs, self._readers = inputs, readers
        # A user's terms get the batch as it was given.
        self._is_ours = not any(overrides(type(each), "terms") for each in readers)
        self._unpack: Callable[[Any], Any] = inputs._quickest_unpack() if self._is_ours else inputs.unpack
        self._held: list[Any] = []
        self._form: list[Any] | None = None
        self._holding = Holding()
        self._capacity = 0
        self._can_wait = True
        self._layouts: list[str] = []

    def accept(self, output: Any) -> Unpacked:
        """Raises for a bad batch, before anything has changed."""
        if type(output) is tuple and len(output) == 2:
            is_plain = type(output[0]) is torch.Tensor and type(output[1]) in _PLAIN
        else:
            is_plain = type(output) in _PLAIN
        if is_plain and not current_repeats().is_here:
            own = output
        else:
            own = own_samples(output, self._readers[0]._group, self._inputs._has_rows)
        batch = () if own is NOTHING else self._unpack(own)
        if (form := [*map(type if type(batch) is Numbers else _form_of, batch)]) != self._form:
            tensors: Any = columns_of([batch]) if type(batch) is Numbers else batch
            self._adapt_to(tensors, form, are_numbers=tensors is not batch)
            # A DTensor's samples count once in any group.
            if own is output and self._capacity:
                for reader in self._readers:
                    reader._rank_state.note_first(tensors, reader._group)
        return batch

    def push(self, batch: Any) -> None:
        if not self._capacity:
            return
        if not (held := self._held):
            for reader, layout in zip(self._readers, self._layouts, strict=True):
                reader._rank_state.expect_from(self, layout)
        held.append(self._holding.keep(batch))
        if len(held) >= self._capacity:
            self.fold_held()

    def fold_held(self) -> None:
        if self._held:
            held, self._held = self._held, []
            try:
                self._fold(held)
            except BaseException as error:
                for reader in self._readers:
                    reader._rank_state.failure = (
                        f"{reader._name_in_reports()} lost samples to {describe_error(error)}"
                    )
                raise

    def release(self) -> None:
        """Folds what is held, and checks the next batch afresh."""
        self.fold_held()
        self._form = None

    def discard(self) -> None:
        self._held, self._form = [], None

    def _adapt_to(self, tensors: Sequence[torch.Tensor], form: list[Any], are_numbers: bool) -> None:
        if not any(map(len, tensors)):
            # An empty batch adds nothing, and need not even have the right shape.
            self.release()
            self._capacity = 0
            return
        for tensor in tensors:
            if tensor.is_complex() or tensor.layout != torch.strided:
                raise TypeError(
                    f"Expected a dense tensor of real numbers, got {tensor.dtype}, {tensor.layout}"
                )
        shared, layouts = self._inputs.check(*tensors), []
        for reader in self._readers:
            # A member's own inputs may accept less than those it shares.
            layouts.append(shared if reader.inputs is self._inputs else reader.inputs.check(*tensors))
            try:
                reader._check_layout(layouts[-1])
            except ValueError as error:
                error.args = (f"{error}{reader.inputs._cure_for_layout(*tensors)}",)
                raise

        if self._form is None:
            self._can_wait = all(map(terms_can_wait, self._readers))
        in_use = self._holding if self._held else None
        holding, capacity = holding_for(tensors, are_numbers, self._can_wait, in_use)
        if self._form is None or holding != self._holding:
            self.fold_held()
        if tensors[0].is_cpu or tensors[0].device.type in WITHOUT_FLOAT64:
            load_if_large(sum(tensor.numel() for tensor in tensors))
        # Batches of several sizes may be held together, so the largest of them sets the limit.
        self._capacity = min(capacity, self._capacity) if self._held else capacity
        self._form, self._holding, self._layouts = form, holding, layouts

    def _fold(self, batches: list[Any]) -> None:
        # State is made and changed in inference mode alone, whatever mode the caller is in.
        with torch._C._InferenceMode(True), torch._C._DisableAutocast():
            first, *others = self._holding.columns(batches)
            device = first.device
            tensors = [first, *[c if c.device == device else to_device(c, device) for c in others]]
            step = self._inputs._samples_at_a_time(*tensors) if self._is_ours else None
            for piece in zip(*(each.split(step) for each in tensors), strict=True) if step else [tensors]:
                self._add_terms_of(self._inputs.read(*piece), first.is_cpu)

    def _add_terms_of(self, shared: Batch, is_on_host: bool) -> None:
        for reader in self._readers:
            batch = shared if reader.inputs is self._inputs else reader.inputs._from_widened(shared)
            # Ours go first only for speed: they may rule out NaN, which saves the common terms a pass.
            # A user's go last, since they might overwrite a NaN before it is noted.
            terms = reader.terms(batch) if self._is_ours else None
            common = batch.common_terms if reader._takes_common_terms else {}
            terms = reader.terms(batch) if terms is None else terms
            reader._rank_state.add({**common, **terms}, is_on_host=is_on_host)


def fold_before_setattr(cls: Any) -> None:
    """So that held batches meet that class's ``terms`` with the attributes that their update saw."""
    own = vars(cls).get("__setattr__")

    def fold_and_set(reader: Any, name: str, value: Any) -> None:
        reader._rank_state.release_feeds()
        (super(cls, reader).__setattr__ if own is None else partial(own, reader))(name, value)

    cls.__setattr__ = fold_and_set


def add_to_all(outputs: Iterable[tuple[Feed, Any]], update_others: Callable[[], None]) -> None:
    """No feed takes its output until all have checked theirs, and the metrics without one are updated."""
    accepted = [(feed, feed.accept(output)) for feed, output in outputs]
    update_others()
    for feed, tensors in accepted:
        feed.push(tensors)
