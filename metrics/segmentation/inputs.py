"""What the segmentation metrics accept: masks with a channel for each class, or label maps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.inputs import Batch, Inputs, shapes_of
from ..core.tensors import as_tensor, unpack_pair
from ..statistics import Count, Invalid, NaNs, Statistic
from ..statistics.masks import is_on_host
from .masks import Overlaps, count_overlaps

_STRAYS = (
    "images whose {} has values that are neither 0 nor 1, nor a class of a label map (turn scores into masks "
    "first, as MONAI's AsDiscrete does; a label map has one channel, and needs num_classes)"
)


class Spaced(NamedTuple):
    """The pair, and a row of voxel sizes for each image."""

    y_pred: Any
    y: Any
    spacing: torch.Tensor


class CountedBatch(Batch):
    """Images of which only the overlaps are left.

    Attributes:
        keeps_details: Each image's scores are wanted too, for the engine.
    """

    def __init__(self, *tensors: torch.Tensor, keeps_details: bool) -> None:
        super().__init__(*tensors)
        self.keeps_details = keeps_details

    @cached_property
    def overlaps(self) -> Overlaps:
        return Overlaps(self.tensors[0])

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        strays = self.overlaps.strays
        is_nan = strays.isnan()
        is_stray = (strays != 0) ^ is_nan
        terms: dict[str, Statistic] = {"count": Count(len(strays)), "nan": NaNs(is_nan.any(1))}
        for index, name in enumerate(("y_pred", "y")):
            terms[f"bad {name}"] = Invalid(is_stray[:, index], _STRAYS.format(name), strays[:, index])
        return terms


class MaskBatch(CountedBatch):
    """Images of one shape, and perhaps the spacing of each.

    Attributes:
        classes: Those that are scored.
    """

    def __init__(self, *tensors: torch.Tensor, classes: range, keeps_details: bool) -> None:
        super().__init__(*tensors, keeps_details=keeps_details)
        self.classes = classes

    @cached_property
    def overlaps(self) -> Overlaps:
        return count_overlaps(self.tensors[0], self.tensors[1], self.classes)


@dataclass(frozen=True)
class Masks(Inputs):
    """``(y_pred, y)`` of shape (N, C, H, W) or (N, C, D, H, W). A label map has one channel.

    Attributes:
        axes: How many the images must have, if a spacing has said so.
        has_spacing: A third entry gives each image's.
    """

    include_background: bool = True
    num_classes: int | None = None
    axes: int | None = None
    has_spacing: bool = False
    keeps_details: bool = False

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        return (*unpack_pair(output[:2]), output[2]) if self.has_spacing else unpack_pair(output)

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y, *spacing = tensors
        classes, axes = self._check_pair(y_pred, y), y.ndim - 2
        if self.axes not in (None, axes):
            raise ValueError(f"spacing has {self.axes} sizes, but y has {axes} axes: {shapes_of(y)}")
        if spacing and spacing[0].shape not in ((len(y), 1), (len(y), axes)):
            raise ValueError(
                f"spacing must give 1 or {axes} sizes for each of {len(y)} images, got {shapes_of(*spacing)}"
            )
        return _layout(len(classes))

    def read(self, *tensors: torch.Tensor) -> CountedBatch:
        return MaskBatch(*tensors, classes=self._check_pair(*tensors[:2]), keeps_details=self.keeps_details)

    def _check_pair(self, y_pred: torch.Tensor, y: torch.Tensor) -> range:
        """Returns the classes that are scored."""
        predicted, true = tuple(y_pred.shape), tuple(y.shape)
        if not len(predicted) == len(true) in (4, 5) or 0 in predicted or 0 in true:
            raise ValueError(
                f"y_pred and y must have the shape (N, C, H, W) or (N, C, D, H, W), got {predicted} and "
                f"{true}. A label map or a single mask needs a channel too: y[:, None]."
            )
        if predicted[0] != true[0] or predicted[2:] != true[2:]:
            raise ValueError(
                f"y_pred and y must have as many images, of one size, got {predicted} and {true}"
            )
        count = self.num_classes or predicted[1]
        if predicted[1] not in (1, count) or true[1] not in (1, count):
            raise ValueError(
                f"y_pred and y must each have a channel for each of {count} classes, or one of labels, got "
                f"{predicted} and {true}. If y_pred is a label map, give num_classes."
            )
        # A lone channel is the foreground.
        return range(0 if self.include_background or count == 1 else 1, count)


@dataclass(frozen=True)
class CountedMasks(Masks):
    """For a metric that needs only the overlaps. On the host they are counted at once, to hold no image."""

    def check(self, *tensors: torch.Tensor) -> str:
        return _layout(Overlaps(*tensors).counts.shape[2]) if len(tensors) == 1 else super().check(*tensors)

    def read(self, *tensors: torch.Tensor) -> CountedBatch:
        if len(tensors) == 1:
            return CountedBatch(*tensors, keeps_details=self.keeps_details)
        return super().read(*tensors)

    def _unpack_lightly(self, output: Any) -> tuple[torch.Tensor, ...]:
        y_pred, y = pair = unpack_pair(output)
        # The feed has its say on whatever is unusual.
        if not (_is_plain(y_pred) and _is_plain(y) and y.shape[0]):
            return pair
        return (count_overlaps(y_pred, y, self._check_pair(y_pred, y)).table,)


def _is_list_of_images(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(x, torch.Tensor | np.ndarray) for x in value)


def split_lists(output: Any) -> list[Any]:
    """Lists become a batch for each image. Their sizes may differ, and stacking would copy them."""
    is_pair = isinstance(output, Spaced) or (isinstance(output, tuple | list) and len(output) == 2)
    if not (is_pair and all(map(_has_images, output[:2])) and any(map(_is_list_of_images, output[:2]))):
        return [output]
    if len({len(entry) for entry in output}) > 1:
        lengths = (f"{name} has {len(entry)}" for name, entry in zip(Spaced._fields, output, strict=False))
        raise ValueError(f"Each image needs one of each, but {' and '.join(lengths)}")
    build = Spaced._make if isinstance(output, Spaced) else tuple
    return [build(as_tensor(each, "An image")[None] for each in image) for image in zip(*output, strict=True)]


def _has_images(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_on_host(tensor) and tensor.layout == torch.strided and not tensor.dtype.is_complex


def _layout(classes: int) -> str:
    return f"{classes} scored classes"
