"""The inputs of object detection: a dict for each image, read into one table on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..core.inputs import Batch, Inputs
from ..core.tensors import as_tensor, describe, split_pair
from ..statistics import Count, Invalid, NaNs, Statistic, Suspect
from ..statistics.flags import NOWHERE

_Images = Sequence[Mapping[str, Any]]

# The table's columns, and its kinds of rows. Each image has a row of its own, which its boxes follow.
_CORNERS, _KIND, _LABEL, _SCORE, _AREA, _CROWD, _WIDTH = slice(4), 4, 5, 6, 7, 8, 9
_IMAGE, _OBJECT, _DETECTION = range(3)
_OTHER_NAMES = {"scores": "confidence", "labels": "class"}


def coco_tensor_list_to_dict_list(output: Any) -> tuple[Any, Any]:
    """An ``output_transform`` that turns a tensor of boxes for each image into the detection metrics' dicts.

    The rows of ``y_pred`` are (x1, y1, x2, y2, score, class). Those of ``y`` are (x1, y1, x2, y2, class), and
    may have a last column that says whether the box is a crowd. A list of dicts is returned as it is.

    >>> y_pred, y = coco_tensor_list_to_dict_list(([torch.ones(3, 6)], [torch.ones(2, 5)]))
    >>> list(y_pred[0]), list(y[0])
    (['bbox', 'confidence', 'class'], ['bbox', 'class'])
    """
    y_pred, y = split_pair(output)
    return _as_dicts(y_pred, "y_pred", ("confidence", "class"), 6), _as_dicts(y, "y", ("class", "iscrowd"), 5)


def _as_dicts(images: Any, side: str, keys: tuple[str, str], narrowest: int) -> Any:
    if not (len(images) and isinstance(images[0], torch.Tensor)):
        return images
    dicts = []
    for boxes in images:
        boxes = boxes.reshape(0, narrowest) if boxes.shape == (0,) else boxes
        if boxes.ndim != 2 or boxes.shape[1] < narrowest:
            raise ValueError(
                f"Each image in {side} must have a row of {narrowest} numbers for each box, "
                f"got {describe(boxes)}"
            )
        dicts.append({"bbox": boxes[:, :4], **dict(zip(keys, boxes[:, 4:].unbind(1), strict=False))})
    return dicts


class BoxBatch(Batch):
    """Some images. Each array has a row for each image, each object in ``y`` and each detection."""

    def __init__(self, table: torch.Tensor, num_classes: int) -> None:
        super().__init__(table)
        self._num_classes, rows = num_classes, table.numpy()
        self.corners = rows[:, _CORNERS]
        self._kinds, self._labels, self.scores, self.areas, self._crowds = rows[:, _KIND:].T.copy()

    @cached_property
    def labels(self) -> np.ndarray:
        """0 for one that is out of range."""
        return np.where(self._has_class, self._labels, 0).astype(np.int32)

    @cached_property
    def groups(self) -> np.ndarray:
        """A number that the boxes of one class in one image share."""
        return (self._kinds == _IMAGE).cumsum(dtype=np.int64) * self._num_classes + self.labels

    @cached_property
    def is_crowd(self) -> np.ndarray:
        return self._crowds != 0

    @cached_property
    def objects(self) -> np.ndarray:
        """The rows of those that can be matched."""
        return np.flatnonzero((self._kinds == _OBJECT) & self._has_class & self._is_finite)

    @cached_property
    def detections(self) -> np.ndarray:
        """The rows of those that can be matched."""
        return np.flatnonzero((self._kinds == _DETECTION) & self._has_class & self._is_finite)

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        is_object, is_detection = self._kinds == _OBJECT, self._kinds == _DETECTION
        x1, y1, x2, y2 = self.corners.T
        is_reversed, labels = (x2 < x1) | (y2 < y1), torch.from_numpy(self._labels)
        reversed_boxes = "boxes with x2 < x1 or y2 < y1 (a box is its corners x1, y1, x2, y2)"
        outside = f"labels outside 0 to {self._num_classes - 1} (see num_classes)"
        is_bad_target = ~self._is_finite | np.isnan(self._crowds) | (~(self.areas >= 0) & ~is_reversed)
        return {
            "count": Count(torch.from_numpy(self._kinds == _IMAGE)),
            "nan": NaNs(_mask(is_detection & ~self._is_finite), "detections with NaN or an infinite box"),
            "bad_target": Invalid(
                _mask(is_object & is_bad_target), "targets with NaN, an infinite box or a negative area"
            ),
            "reversed_target": Invalid(_mask(is_object & is_reversed), f"target {reversed_boxes}"),
            "reversed": Suspect(_mask(is_detection & is_reversed), f"predicted {reversed_boxes}"),
            "bad_target_label": Invalid(_mask(is_object & ~self._has_class), f"target {outside}", labels),
            "bad_label": Suspect(
                _mask(is_detection & ~self._has_class), f"predicted {outside}, which it leaves out", labels
            ),
        }

    @cached_property
    def _has_class(self) -> np.ndarray:
        labels = self._labels
        return (labels >= 0) & (labels < self._num_classes) & (labels == labels.round())

    @cached_property
    def _is_finite(self) -> np.ndarray:
        """A score may be infinite, since it is only compared."""
        x1, y1, x2, y2 = map(np.isfinite, self.corners.T)
        return x1 & y1 & x2 & y2 & ~np.isnan(self.scores)


@dataclass(frozen=True)
class Boxes(Inputs):
    """``(y_pred, y)``: two lists with a dict for each image."""

    num_classes: int
    _regroups_rows = True
    """Tells a wrapper that the rows are not the samples."""

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        y_pred, y = split_pair(output)
        detections, objects = _Side(y_pred, "y_pred"), _Side(y, "y")
        if len(y_pred) != len(y):
            raise ValueError(f"y_pred has {len(y_pred)} images, but y has {len(y)}")
        counts = np.array([[1] * len(y), objects.counts, detections.counts], np.int64).T.ravel()
        kinds = np.array([_IMAGE, _OBJECT, _DETECTION] * len(y)).repeat(counts)
        table = np.zeros((len(kinds), _WIDTH))
        table[:, _KIND] = kinds

        rows, corners = np.flatnonzero(kinds == _DETECTION), detections.corners()
        table[rows, _CORNERS], table[rows, _AREA] = corners, _areas_of(corners)
        table[rows, _LABEL], table[rows, _SCORE] = detections.column("labels"), detections.column("scores")

        rows, corners = np.flatnonzero(kinds == _OBJECT), objects.corners()
        table[rows, _CORNERS], table[rows, _AREA] = corners, objects.column_or("area", _areas_of(corners))
        table[rows, _LABEL] = objects.column("labels")
        table[rows, _CROWD] = objects.column_or("iscrowd", np.zeros(len(rows)))
        return (torch.from_numpy(table),)

    def read(self, *tensors: torch.Tensor) -> BoxBatch:
        return BoxBatch(tensors[0], self.num_classes)


class _Side:
    """``y_pred`` or ``y``. It checks each entry, and joins those of all images in float64."""

    def __init__(self, images: Any, name: str) -> None:
        if not isinstance(images, list | tuple) or not all(isinstance(each, Mapping) for each in images):
            raise TypeError(
                f"{name} must be a list with a dict for each image, got {describe(images)}. For a tensor "
                "for each image, pass the output through coco_tensor_list_to_dict_list."
            )
        self._images: _Images = images
        self._name = name
        self._boxes = [self._entry(image, "bbox") for image in images]
        for shape in (shapes := [boxes.shape for boxes in self._boxes]):
            if shape[1:] != (4,) and shape != (0,):
                raise ValueError(f"'bbox' in {name} must have the shape (boxes, 4), got {tuple(shape)}")
        self.counts = [shape[0] for shape in shapes]

    def corners(self) -> np.ndarray:
        return _joined(self._boxes, self.counts).reshape(-1, 4)

    def column(self, key: str) -> np.ndarray:
        return self._column(key, self._images, self.counts)

    def column_or(self, key: str, default: np.ndarray) -> np.ndarray:
        """For an entry that an image need not have."""
        if having := [(image, n) for image, n in zip(self._images, self.counts, strict=True) if key in image]:
            is_given = np.repeat([key in image for image in self._images], self.counts)
            default[is_given] = self._column(key, *zip(*having, strict=True))
        return default

    def _column(self, key: str, images: _Images, counts: Sequence[int]) -> np.ndarray:
        entries = [self._entry(image, key) for image in images]
        for entry, count in zip(entries, counts, strict=True):
            if entry.shape != (count,):
                raise ValueError(
                    f"An image in {self._name} has {count} boxes, so its {key!r} must have the shape "
                    f"({count},), got {tuple(entry.shape)}"
                )
        return _joined(entries, counts)

    def _entry(self, image: Mapping[str, Any], key: str) -> torch.Tensor:
        if (name := key if key in image else _OTHER_NAMES.get(key, key)) not in image:
            raise ValueError(f"Each image in {self._name} needs the key {key!r}, got {describe(image)}")
        entry = image[name]
        return entry if type(entry) is torch.Tensor else as_tensor(entry, f"{key!r} in {self._name}")


def _joined(entries: Sequence[torch.Tensor], counts: Sequence[int]) -> np.ndarray:
    entries = [entry for entry, count in zip(entries, counts, strict=True) if count]
    if not entries:
        return np.zeros(0)
    for entry in (forms := {(each.dtype, each.device, each.layout): each for each in entries}).values():
        if entry.is_complex() or entry.layout != torch.strided:
            raise TypeError(f"Expected a dense tensor of real numbers, got {entry.dtype}, {entry.layout}")
    # Joining would round unlike dtypes, and XLA would compile it again for each batch's shapes.
    if len(forms) > 1 or entries[0].device.type == "xla":
        entries = [entry.cpu().double() for entry in entries]
    with torch._C._DisableAutocast():
        return torch.cat(entries).cpu().double().numpy(force=True)


def _areas_of(corners: np.ndarray) -> np.ndarray:
    x1, y1, x2, y2 = corners.T
    with np.errstate(invalid="ignore", over="ignore"):
        return (x2 - x1) * (y2 - y1)


def _mask(mask: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(mask) if mask.any() else NOWHERE
