"""Binary and multilabel batches on the CPU, once a look has shown that they hold no bad value.

They are counted without int64 copies and rows. `LabelBatch` gives the same counts on any device.
"""

import math
from functools import cached_property

import numpy as np
import torch

from ..kernels.counts import count_ones
from ..kernels.elements import readable
from ..kernels.loading import kernels_serve
from ..statistics import Count, Statistic
from ..statistics.masks import as_array, columns_first, count_by_column, is_on_host
from .labels import LabelBatch, unraised_flags
from .scores import comparable

_BYTES_IN_CACHE = 1 << 19
_FEWEST_FOR_KERNEL = 1 << 14
_WIDE = (torch.int64, torch.int32, torch.float32, torch.float64)
_LONG_PLANE = 1 << 11
_EXACT_IN_FLOAT32 = 1 << 24


def narrowed(labels: torch.Tensor) -> torch.Tensor:
    """The same values in a byte each, if that is quickly seen to be possible."""
    if labels.dtype not in _WIDE or labels.layout != torch.strided or not labels.is_cpu:
        return labels
    values = labels.numpy(force=True)
    if values.dtype.kind == "i":
        fits = values.view(f"u{values.itemsize}").max() < 256
        return torch.from_numpy(values.astype(np.uint8)) if fits else labels
    ones = values == 1
    return torch.from_numpy(ones.view(np.uint8)) if (ones | (values == 0)).all() else labels


def checked(plain: LabelBatch) -> LabelBatch:
    """A quicker batch if there is one, and otherwise this one."""
    (y_pred, y), ignored = plain.tensors, plain._ignore_index
    if not is_on_host(y) or abs(ignored or 0) > _EXACT_IN_FLOAT32:
        return plain
    if plain.kind == "binary":
        counts = _count_binary(y_pred.detach(), y.detach(), ignored)
        return plain if counts is None else _Binary(plain, counts[:3], counts[3])
    if (masks := _masks_of(y_pred, y, ignored)) is None:
        return plain
    masks = masks.reshape(len(masks), len(y), plain.classes, -1)
    return _Multilabel(plain, masks[:3], None if ignored is None else masks[3])


class _Checked(LabelBatch):
    """The plain batch makes the rows of its counts, should a wrapper ask for them."""

    def __init__(self, plain: LabelBatch, rows_kept: int) -> None:
        super().__init__(*plain.tensors, kind=plain.kind, ignore_index=plain._ignore_index)
        self._plain = plain
        self.common_terms = {
            "count": Count._known(rows_kept, lambda: plain.wanted_rows),
            **unraised_flags(plain.kind),
        }

    @cached_property
    def wrong_rows(self) -> Count:
        plain = self._plain
        return Count._known(self._count_wrong_rows(), lambda: plain.wrong_rows._rows())

    @cached_property
    def outcomes(self) -> Statistic:
        plain = self._plain
        return Count._known(_as_outcomes(self._count_ones()), lambda: plain.outcome_masks)

    def _count_wrong_rows(self) -> int:
        raise NotImplementedError

    def _count_ones(self) -> np.ndarray:
        """For each label: in both, in the targets, and in the predictions."""
        raise NotImplementedError


class _Binary(_Checked):
    def __init__(self, plain: LabelBatch, ones: list[int], kept: int) -> None:
        super().__init__(plain, kept)
        self._ones = ones

    def _count_wrong_rows(self) -> int:
        hits, actual, predicted = self._ones
        return actual + predicted - 2 * hits

    def _count_ones(self) -> np.ndarray:
        return np.array(self._ones, np.int64)[:, None]


class _Multilabel(_Checked):
    """Each mask is (samples, labels, positions). There are three of ones, in the order of `_count_ones`."""

    def __init__(self, plain: LabelBatch, ones: np.ndarray, kept: np.ndarray | None) -> None:
        self._ones, self._kept, self._row_count = ones, kept, ones.shape[1] * ones.shape[3]
        super().__init__(plain, self._row_count if kept is None else _rows_with_any(kept))

    @cached_property
    def counted(self) -> Count:
        plain, kept = self._plain, self._kept
        total = np.full(self.classes, self._row_count, np.int64) if kept is None else _by_label(kept[None])[0]
        return Count._known(total, lambda: plain.counts)

    @cached_property
    def outcomes_by_row(self) -> torch.Tensor:
        dtype = np.min_scalar_type(self.classes)
        ones = np.array([columns_first(mask.view(np.uint8)).sum(1, dtype).ravel() for mask in self._ones])
        return torch.from_numpy(_as_outcomes(ones).astype(np.float64).T)

    def _count_wrong_rows(self) -> int:
        return _rows_with_any(self._ones[1] != self._ones[2])

    def _count_ones(self) -> np.ndarray:
        return _by_label(self._ones)


def _count_binary(y_pred: torch.Tensor, y: torch.Tensor, ignored: int | None) -> list[int] | None:
    """How many are true in each of `_masks_of`."""
    if _kernel_repays(y_pred, y):
        first, second = (readable(each).reshape(-1) for each in (y_pred, y))
        *counts, others = count_ones(first, second, math.nan if ignored is None else float(ignored))
        return None if others else counts
    counts = [0, 0, 0, y.numel() if ignored is None else 0]
    for _, pair in _pieces(y_pred, y):
        if (masks := _masks_of(*pair, ignored)) is None:
            return None
        for index, mask in enumerate(masks):
            counts[index] += int(np.count_nonzero(mask))
    return counts


def _kernel_repays(*tensors: torch.Tensor) -> bool:
    """NumPy is quicker for bytes, and the kernel would need a copy of what it cannot read in place."""
    is_large_and_wide = tensors[0].numel() > _FEWEST_FOR_KERNEL and max(each.itemsize for each in tensors) > 1
    are_readable = (each.is_contiguous() and each.dtype not in (torch.int8, torch.int16) for each in tensors)
    return is_large_and_wide and all(are_readable) and kernels_serve(*tensors)


def _masks_of(y_pred: torch.Tensor, y: torch.Tensor, ignored: int | None) -> np.ndarray | None:
    """Flat rows for hits, actual ones, predicted ones and, if any may be ignored, the kept labels."""
    masks = np.empty((3 if ignored is None else 4, y.numel()), bool)
    for place, (own_y_pred, own_y) in _pieces(y_pred, y):
        (hits, actual, predicted), kept = masks[:3, place], None if ignored is None else masks[3, place]
        if not (_mark_ones(own_y_pred, predicted) and _mark_ones(own_y, actual, ignored, kept)):
            return None
        if kept is not None:
            masks[1:3, place] &= kept
        np.logical_and(actual, predicted, out=hits)
    return masks


def _pieces(y_pred: torch.Tensor, y: torch.Tensor) -> list[tuple[slice, tuple[torch.Tensor, torch.Tensor]]]:
    """So that the labels come from memory once, however often they are read."""
    step = _BYTES_IN_CACHE // max(y_pred.itemsize, y.itemsize, 2)
    if y.numel() <= step or not (y_pred.is_contiguous() and y.is_contiguous()):
        return [(slice(None), (y_pred, y))]
    y_pred, y = y_pred.view(-1), y.view(-1)
    places = (slice(start, start + step) for start in range(0, len(y), step))
    return [(place, (y_pred[place], y[place])) for place in places]


def _mark_ones(
    labels: torch.Tensor, ones: np.ndarray, ignored: int | None = None, kept: np.ndarray | None = None
) -> bool:
    """Fills the flat masks. Returns whether every label is 0, 1 or ignored."""
    values = as_array(labels if labels.dtype == torch.bool else comparable(labels))
    ones = ones.reshape(values.shape)
    if kept is None and values.dtype.kind != "f":
        np.not_equal(unsigned := values.view(f"u{values.itemsize}"), 0, out=ones)
        return values.dtype == bool or bool(unsigned.max() <= 1)
    is_known = np.equal(values, 1, out=ones) | (values == 0)
    if kept is not None:
        is_known |= (is_ignored := values == ignored)
        np.logical_not(is_ignored, out=kept.reshape(values.shape))
    return bool(is_known.all())


def _rows_with_any(mask: np.ndarray) -> int:
    return int(np.count_nonzero(columns_first(mask).any(1)))


def _as_outcomes(ones: np.ndarray) -> np.ndarray:
    """A one that is no hit is a miss in the targets, and a false alarm in the predictions."""
    ones[1:] -= ones[0]
    return ones


def _by_label(masks: np.ndarray) -> np.ndarray:
    count, samples, labels, positions = masks.shape
    if positions > 1 and samples * positions >= _LONG_PLANE:
        return np.array([[np.count_nonzero(mask[:, i]) for i in range(labels)] for mask in masks], np.int64)
    counts = count_by_column(masks.reshape(count, samples, -1))
    return counts.reshape(count, labels, positions).sum(2) if positions > 1 else counts
