"""Reads one-hot masks and label maps, and counts where they overlap, without waiting for a device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..statistics.masks import as_array, is_on_host
from ..transfers import borrowed

# Volumes are read in tiles of this many entries, so no temporary grows with them.
_TILE_IN_CACHE, _TILE_ON_ACCELERATOR = 1 << 18, 1 << 24
# Up to here, comparing each label with every class is quicker than a histogram.
_FEW_CLASSES = 32
_MOST_WORDS_SUMMED = 255
_ONE_FOR_EACH_BYTE = np.ones(8)
_HALVES = torch.float16, torch.bfloat16


class Overlaps(NamedTuple):
    """One float64 table, with a row for each image, that holds all the counts exactly."""

    table: torch.Tensor

    @property
    def counts(self) -> torch.Tensor:
        """(3, images, classes): the voxels in the prediction, in the truth and in both."""
        return self.table[:, 2:].unflatten(1, (3, -1)).transpose(0, 1)

    @property
    def strays(self) -> torch.Tensor:
        """(images, 2): a value of ``y_pred`` and one of ``y`` that is neither a mask's nor a class, or 0."""
        return self.table[:, :2]


def is_label_map(values: torch.Tensor | np.ndarray, classes: range) -> bool:
    """``classes`` are those that are scored, among which the last always is."""
    return values.shape[1] < classes.stop


def mask_of_class(values: torch.Tensor, classes: range, image: int, label: int) -> np.ndarray:
    """On the host."""
    channel, wanted = (
        (values[image, 0], label) if is_label_map(values, classes) else (values[image, label], 1)
    )
    return as_array(channel) == wanted if is_on_host(channel) else (channel == wanted).cpu().numpy()


def count_overlaps(y_pred: torch.Tensor, y: torch.Tensor, classes: range) -> Overlaps:
    if is_on_host(y_pred) and is_on_host(y):
        needs_histogram = len(classes) > _FEW_CLASSES and y_pred.shape[1] == y.shape[1] == 1
        table = None if needs_histogram else _count_with_numpy(y_pred, y, classes)
        if table is not None:
            return Overlaps(torch.from_numpy(table))
    return count_plainly(y_pred.detach(), y.detach().to(y_pred.device), classes)


def count_plainly(y_pred: torch.Tensor, y: torch.Tensor, classes: range) -> Overlaps:
    """It never looks at a value."""
    overlaps = Overlaps(y.new_zeros((len(y), 2 + 3 * len(classes)), dtype=torch.float64))
    are_labels = [is_label_map(side, classes) for side in (y_pred, y)]
    sides = [
        side[:, 0 if labels else classes.start :].flatten(2)
        for side, labels in zip((y_pred, y), are_labels, strict=True)
    ]
    size = _TILE_IN_CACHE if y.is_cpu else _TILE_ON_ACCELERATOR
    for rows, voxels in _tiles(len(y), 1 if all(are_labels) else len(classes), sides[0].shape[2], size):
        tiles = [side[rows, :, voxels] for side in sides]
        tiles = [tile if tile.dtype == torch.float64 else tile.float() for tile in tiles]
        for index, tile in enumerate(tiles):
            strays = overlaps.strays[rows, index]
            strays.copy_(_either(strays, _stray_values(tile, classes.stop - 1 if are_labels[index] else 1)))
        if all(are_labels):
            overlaps.counts[:, rows].add_(_histograms(tiles, classes))
            continue
        labels = torch.arange(classes.start, classes.stop, device=y.device)[:, None]
        predicted, true = (tile == (labels if are_labels[index] else 1) for index, tile in enumerate(tiles))
        overlaps.counts[:, rows].add_(
            torch.stack([each.sum(2) for each in (predicted, true, predicted & true)])
        )
    return overlaps


def _tiles(images: int, channels: int, voxels: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Several small images, or a part of a large one."""
    height, width = max(size // (channels * voxels), 1), max(size // channels, 1)
    for top in range(0, images, height):
        for left in range(0, voxels, width):
            yield slice(top, top + height), slice(left, left + width)


def _stray_values(tile: torch.Tensor, highest: int) -> torch.Tensor:
    """For each image, a value that is no whole number from 0 to ``highest``, or else 0."""
    strays = tile.masked_fill(tile.round().clamp_(0, highest) == tile, 0)
    return _either(strays.amin((1, 2)), strays.amax((1, 2)))


def _either(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.where(second == 0, first, second)


def _histograms(tiles: list[torch.Tensor], classes: range) -> torch.Tensor:
    """The counts for two label maps, with work that does not grow with the number of classes."""
    predicted, true = (tile[:, 0].long().clamp_(0, classes.stop - 1) for tile in tiles)
    ones = true.new_ones(1).expand_as(true)
    histograms = true.new_zeros((3, len(true), classes.stop))
    histograms[0].scatter_add_(1, predicted, ones)
    histograms[1].scatter_add_(1, true, ones)
    histograms[2].scatter_add_(1, true, (predicted == true).long())
    return histograms[:, :, classes.start :]


def _count_with_numpy(y_pred: torch.Tensor, y: torch.Tensor, classes: range) -> np.ndarray | None:
    """The same table, or None if there is a stray value."""
    predicted, true = _as_rows_of_voxels(y_pred), _as_rows_of_voxels(y)
    (images, _, length), channels = true.shape, len(classes)
    table = np.zeros((images, 2 + 3 * channels))
    counts = table[:, 2:].reshape(images, 3, channels).swapaxes(0, 1)
    for rows, voxels in _tiles(images, channels, length, _TILE_IN_CACHE):
        first, second = predicted[rows, :, voxels], true[rows, :, voxels]
        height, _, width = first.shape
        # The rows are filled up to whole words.
        padded = (np.zeros if width % 8 else np.empty)((3, height, channels, width + -width % 8), bool)
        masks = padded[..., :width] if width % 8 else padded
        in_first, in_second = masks[0], masks[1]
        if not (_read_masks(first, classes, in_first) and _read_masks(second, classes, in_second)):
            return None
        np.logical_and(in_first, in_second, masks[2])
        total = counts[:, rows]
        total += _count_in_rows(padded)
    return table


def _as_rows_of_voxels(values: torch.Tensor) -> np.ndarray | torch.Tensor:
    """Halves stay tensors, to be widened a tile at a time."""
    values = borrowed(values.detach() if values.requires_grad else values)
    whole = values if values.dtype in _HALVES else values.numpy()
    return whole.reshape(whole.shape[0], whole.shape[1], -1)


def _read_masks(values: np.ndarray | torch.Tensor, classes: range, masks: np.ndarray) -> bool:
    """Fills in the masks, unless there is a stray value."""
    tile = values if isinstance(values, np.ndarray) else as_array(values)
    tile = tile if tile.strides[2] == tile.itemsize else np.ascontiguousarray(tile)
    if is_label_map(tile, classes):
        if not 0 <= tile.min() <= tile.max() < classes.stop:
            return False
        labels = tile.astype(np.min_scalar_type(classes.stop))
        np.equal(labels, np.arange(classes.start, classes.stop, dtype=labels.dtype)[:, None], masks)
        return tile.dtype.kind != "f" or bool((labels == tile).all())
    tile = tile[:, classes.start :] if classes.start else tile
    if tile.dtype.kind == "b":
        masks[...] = tile
        return True
    return np.count_nonzero(np.equal(tile, 1, masks)) == np.count_nonzero(tile != 0)


def _count_in_rows(masks: np.ndarray) -> np.ndarray:
    """``masks.sum(-1)``, which NumPy takes many times as long for."""
    words = masks.view(np.uint64)
    if words.shape[-1] <= _MOST_WORDS_SUMMED:
        # Each of a word's bytes counts by itself, and cannot overflow.
        return np.add.reduce(words, -1, keepdims=True).view(np.uint8).dot(_ONE_FOR_EACH_BYTE)
    return np.reshape([np.count_nonzero(row) for row in masks.reshape(-1, masks.shape[-1])], masks.shape[:-1])
