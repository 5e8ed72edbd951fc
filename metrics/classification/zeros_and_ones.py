"""Binary and multilabel batches on the CPU, once a look has shown that they hold no bad value.

Their counts come from one mask for each side. `LabelBatch` gives the same ones on any device.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from ..statistics import Count, Statistic
from ..statistics.flags import NOWHERE
from ..statistics.masks import as_array, count_by_column, is_on_host
from .labels import LabelBatch
from .scores import comparable

_ELEMENTS_IN_CACHE = 1 << 16
_LONG_PLANE = 1 << 11
_EXACT_IN_FLOAT32 = 1 << 24


def checked(batch: LabelBatch) -> LabelBatch:
    """The quicker batch, or else this one."""
    (y_pred, y), ignored = batch.tensors, batch._ignore_index
    if not is_on_host(y) or abs(ignored or 0) > _EXACT_IN_FLOAT32:
        return batch
    predicted = _masks_of(y_pred, [1])
    actual = predicted and _masks_of(y, [1] if ignored is None else [1, ignored])
    return _ZerosAndOnes(batch, predicted[0], *actual) if predicted and actual else batch


class _ZerosAndOnes(LabelBatch):
    """Its masks are (samples, labels, positions). The plain batch has the rows, should a wrapper ask."""

    def __init__(
        self, plain: LabelBatch, predicted: np.ndarray, actual: np.ndarray, ignored: np.ndarray | None = None
    ) -> None:
        super().__init__(*plain.tensors, kind=plain.kind, ignore_index=plain._ignore_index)
        shape = (len(actual), self.classes, -1) if self.kind == "multilabel" else (1, 1, -1)
        self._plain, self._kept = plain, None if ignored is None else ~ignored.reshape(shape)
        self._predicted, self._actual = (
            mask.reshape(shape) if self._kept is None else mask.reshape(shape) & self._kept
            for mask in (predicted, actual)
        )
        self._row_count = actual.size // shape[1]

    @cached_property
    def wrong_rows(self) -> Count:
        plain = self._plain
        return Count._known(_rows_with_any(self._predicted != self._actual), lambda: plain.wrong_rows._rows())

    @cached_property
    def counted(self) -> Count:
        plain, kept = self._plain, self._kept
        total = np.full(self.classes, self._row_count, np.int64) if kept is None else _by_label(kept)
        return Count._known(total, lambda: plain.counts)

    @cached_property
    def outcomes(self) -> Statistic:
        plain, counts = self._plain, np.array([_by_label(mask) for mask in self._hits_and_sides()])
        counts[1:] -= counts[0]
        return Count._known(counts, lambda: plain.outcome_masks)

    @cached_property
    def outcomes_by_row(self) -> torch.Tensor:
        counts = np.array([mask.sum(1, np.int32).ravel() for mask in self._hits_and_sides()], np.float64)
        counts[1:] -= counts[0]
        return torch.from_numpy(counts.T)

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        plain, count = self._plain, self._row_count if self._kept is None else _rows_with_any(self._kept)
        return {"count": Count._known(count, lambda: plain.wanted_rows), **self._flags([NOWHERE] * 3)}

    def _hits_and_sides(self) -> tuple[np.ndarray, ...]:
        return self._predicted & self._actual, self._actual, self._predicted


def _masks_of(labels: torch.Tensor, values: Sequence[int]) -> list[np.ndarray]:
    """Where they equal each of the values. Nothing, if any label is neither one of those nor 0."""
    if labels.dtype == torch.bool and values == [1]:
        return [labels.numpy()]
    labels = comparable(labels)
    if labels.dtype == torch.uint8 and values == [1]:
        return [labels.numpy().view(bool)] if labels.numpy().max() <= 1 else []
    masks = [np.empty(labels.shape, bool) for _ in values]
    for piece, parts in _pieces(labels, masks):
        is_known = piece == 0
        for value, part in zip(values, parts, strict=True):
            part[...] = piece == value
            is_known |= part
        if not is_known.all():
            return []
    return masks


def _pieces(labels: torch.Tensor, masks: list[np.ndarray]) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """So that the labels come from memory once, however often they are compared."""
    if labels.numel() <= 2 * _ELEMENTS_IN_CACHE or not labels.is_contiguous():
        yield as_array(labels), masks
        return
    flat, masks = labels.view(-1), [mask.reshape(-1) for mask in masks]
    for start in range(0, len(flat), _ELEMENTS_IN_CACHE):
        piece = slice(start, start + _ELEMENTS_IN_CACHE)
        yield as_array(flat[piece]), [mask[piece] for mask in masks]


def _by_label(mask: np.ndarray) -> np.ndarray:
    samples, labels, positions = mask.shape
    if labels == 1 or (positions > 1 and samples * positions >= _LONG_PLANE):
        return np.array([np.count_nonzero(mask[:, label]) for label in range(labels)], np.int64)
    return count_by_column(mask).sum(1) if positions > 1 else count_by_column(mask[:, :, 0])


def _rows_with_any(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask.any(1) if mask.shape[1] > 1 else mask))
