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
from .inputs import Inputs
from .overrides import terms_can_wait
from .own_samples import NOTHING, own_samples
from .state import State

_MOST_BATCHES = 256
_MOST_BYTES = 1 << 20
WITHOUT_FLOAT64 = ("xla", "mps")
# Folding means a transfer to the host there, so it should be rare even for large batches.
_MOST_BYTES_WITHOUT_FLOAT64 = 1 << 28
_form_of = attrgetter("shape", "dtype", "device")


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
        self._held: list[Sequence[torch.Tensor]] = []
        self._form: list[Any] | None = None
        self._capacity = 0
        self._can_wait = True
        self._layout = ""

    def accept(self, output: Any) -> tuple[torch.Tensor, ...]:
        """Raises for a bad batch, before anything has changed."""
        is_pair = type(output) is tuple and len(output) == 2
        if is_pair and type(output[0]) is type(output[1]) is torch.Tensor and not current_repeats().is_here:
            own = output
        else:
            own = own_samples(output, self._readers[0]._group, self._inputs._has_rows)
        tensors = () if own is NOTHING else self._inputs.unpack(own)
        if [*map(_form_of, tensors)] != self._form:
            self._adapt_to(tensors)
            # A DTensor's samples count once in any group.
            if own is output and self._capacity:
                for reader in self._readers:
                    reader._rank_state.note_first(tensors, reader._group)
        return tensors

    def push(self, tensors: tuple[torch.Tensor, ...]) -> None:
        if not self._capacity:
            return
        if not self._held:
            for reader in self._readers:
                reader._rank_state.expect_from(self, self._layout)
        # A batch that is folded at once needs no copy.
        is_last = len(self._held) + 1 >= self._capacity
        self._held.append(
            tensors if is_last else [(t.detach() if t.requires_grad else t).clone() for t in tensors]
        )
        if is_last:
            self.fold_held()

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

    def _adapt_to(self, tensors: tuple[torch.Tensor, ...]) -> None:
        form = [*map(_form_of, tensors)]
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
            reader.inputs.check(*tensors)
            reader._check_layout(layout)

        if self._form is None:
            self._can_wait = all(map(terms_can_wait, self._readers))
        if self._form is None or _without_rows(form) != _without_rows(self._form):
            self.fold_held()
        on_host = tensors[0].device.type in WITHOUT_FLOAT64
        room = _MOST_BYTES_WITHOUT_FLOAT64 if on_host else _MOST_BYTES
        if on_host or tensors[0].is_cpu:
            load_if_large(sum(tensor.numel() for tensor in tensors))
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        capacity = min(max(room // max(size, 1), 1), _MOST_BATCHES if self._can_wait else 1)
        # Batches of several sizes may be held together, so the largest of them sets the limit.
        self._capacity = min(capacity, self._capacity) if self._held else capacity
        self._form, self._layout = form, layout

    def _fold(self, batches: list[Any]) -> None:
        device = batches[0][0].device
        if device.type in WITHOUT_FLOAT64:
            device = torch.device("cpu")
            batches = [[tensor.cpu() for tensor in tensors] for tensors in batches]
        # State is made and changed in inference mode alone, whatever mode the caller is in.
        with torch.inference_mode(), torch._C._DisableAutocast():
            columns = map(_concatenated, zip(*batches, strict=True))
            batch = self._inputs.read(*(column.to(device, non_blocking=column.is_cpu) for column in columns))
            for reader in self._readers:
                common = batch.common_terms if reader._takes_common_terms else {}
                reader._rank_state.add({**common, **reader.terms(batch)})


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


def _concatenated(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _without_rows(form: list[Any]) -> list[Any]:
    return [(shape[1:], dtype, device) for shape, dtype, device in form]
