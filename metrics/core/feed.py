"""Holds updates back, and folds many at once. For small batches, calling torch is most of the cost.

This is also the one place that guards against autograd, autocast, inference mode and reused buffers.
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
from .inputs import Inputs
from .numbers import NumberInputs, Numbers, columns_of
from .overrides import overrides, terms_can_wait
from .own_samples import NOTHING, own_samples
from .state import State

_MOST_BATCHES = 256
_MOST_ROWS_OF_NUMBERS = 4096
_MOST_BYTES = 1 << 20
# On the host, holding a batch costs two copies of it, which a fold that so few share does not repay.
_FEWEST_BATCHES = 4
WITHOUT_FLOAT64 = ("xla", "mps")
# Folding means a transfer to the host there, so it should be rare even for large batches.
_MOST_BYTES_WITHOUT_FLOAT64 = 1 << 28
_HOST = torch.device("cpu")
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
    """The way of updates into one metric, or into the members of a group with equal inputs and ranks."""

    def __init__(self, inputs: Inputs, readers: list[Reader]) -> None:
        self._inputs, self._readers = inputs, readers
        # A user's terms get the dtypes that were given.
        is_light = isinstance(inputs, NumberInputs) and not any(overrides(type(r), "terms") for r in readers)
        self._unpack: Callable[[Any], Any] = inputs.unpack_lightly if is_light else inputs.unpack
        self._held: list[Any] = []
        self._form: list[Any] | None = None
        # What batches must have in common to be concatenated.
        self._form_of_rows: list[Any] = []
        self._capacity = 0
        self._can_wait = True
        self._layout = ""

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
            tensors = columns_of([batch]) if type(batch) is Numbers else batch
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
            for reader in self._readers:
                reader._rank_state.expect_from(self, self._layout)
        if len(held) + 1 >= self._capacity:
            # A batch that is folded at once needs no copy.
            held.append(batch)
            self.fold_held()
        else:
            held.append(batch if type(batch) is Numbers else [*map(_copy_of, batch)])

    def fold_held(self) -> None:
        if self._held:
            held, self._held = self._held, []
            try:
                self._fold(held)
            except BaseException as error:
                for reader in self._readers:
                    reader._rank_state.loss = (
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
        layout = self._inputs.check(*tensors)
        for reader in self._readers:
            # A member's own inputs may accept less than those it shares.
            if reader.inputs is not self._inputs:
                reader.inputs.check(*tensors)
            reader._check_layout(layout)

        if self._form is None:
            self._can_wait = all(map(terms_can_wait, self._readers))
        form_of_rows = form if are_numbers else [(shape[1:], dtype, device) for shape, dtype, device in form]
        if self._form is None or form_of_rows != self._form_of_rows:
            self.fold_held()
        if tensors[0].is_cpu or tensors[0].device.type in WITHOUT_FLOAT64:
            load_if_large(sum(map(torch.Tensor.numel, tensors)))
        capacity = _MOST_ROWS_OF_NUMBERS if are_numbers else _batches_to_hold(tensors)
        # Batches of several sizes may be held together, so the largest of them sets the limit.
        self._capacity = min(capacity, self._capacity if self._held else capacity) if self._can_wait else 1
        self._form, self._form_of_rows, self._layout = form, form_of_rows, layout

    def _fold(self, batches: list[Any]) -> None:
        if type(batches[0]) is Numbers:
            batches = [columns_of(batches)]
        device = _HOST if batches[0][0].is_cpu else batches[0][0].device
        if device is not _HOST and device.type in WITHOUT_FLOAT64:
            device = _HOST
            batches = [[tensor.cpu() for tensor in tensors] for tensors in batches]
        # State is made and changed in inference mode alone, whatever mode the caller is in.
        with torch._C._InferenceMode(True), torch._C._DisableAutocast():
            columns = batches[0] if len(batches) == 1 else map(torch.cat, zip(*batches, strict=True))
            batch = self._inputs.read(*[c if c.device == device else to_device(c, device) for c in columns])
            for reader in self._readers:
                # First, since they may find out what saves the common terms a pass over the batch.
                terms = reader.terms(batch)
                common = batch.common_terms if reader._takes_common_terms else {}
                reader._rank_state.add({**common, **terms}, is_on_host=device is _HOST)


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


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def _batches_to_hold(tensors: Sequence[torch.Tensor]) -> int:
    size = max(sum(tensor.nbytes for tensor in tensors), 1)
    if tensors[0].is_cpu:
        count = _MOST_BYTES // size if size * _FEWEST_BATCHES <= _MOST_BYTES else 1
    else:
        is_folded_on_host = tensors[0].device.type in WITHOUT_FLOAT64
        count = (_MOST_BYTES_WITHOUT_FLOAT64 if is_folded_on_host else _MOST_BYTES) // size
    return min(max(count, 1), _MOST_BATCHES)
