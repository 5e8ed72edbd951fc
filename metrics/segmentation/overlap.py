"""Dice and IoU for each image."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Totals
from ..core.settings import Setting
from .base import ImageMetric, check_bool, share_of_images
from .inputs import CountedBatch, CountedMasks


class _Overlap(ImageMetric):
    inputs = CountedMasks()
    ignore_empty = Setting(check_bool, needs_reset=True)

    def _choose_for_empty(self, ignore_empty: bool | None) -> None:
        self._warns_of_empty = ignore_empty is None
        self.ignore_empty = True if ignore_empty is None else ignore_empty

    def _ratio(self, predicted: torch.Tensor, true: torch.Tensor, both: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _scores(self, batch: CountedBatch) -> torch.Tensor:
        predicted, true, both = batch.overlaps.counts
        scores = self._ratio(predicted, true, both)
        if self.ignore_empty:
            return scores.masked_fill_(true == 0, math.nan)
        return scores.nan_to_num_(1)

    def _warn_of_empty_masks(self, total: Totals) -> None:
        if self._warns_of_empty and total.left_out:
            self._warn(
                f"leaves out {share_of_images(total.left_out, total)}, whose y is empty, whatever was "
                "predicted there. Pass ignore_empty=False to score them, or ignore_empty=True to leave "
                "them out without this warning."
            )


class MeanDice(_Overlap):
    """The Dice score of each image, averaged over the image's classes and then over the images.

    ::

        2 TP / (2 TP + FP + FN), from the voxels of one class in one image

    `DiceCoefficient` pools the voxels of all images instead, which gives another number. The arguments are
    those of MONAI's handler and metric.

    ``y_pred`` and ``y`` are masks of zeros and ones, of shape (N, C, H, W) or (N, C, D, H, W), or lists of
    images of any sizes. Other values, such as logits, make ``compute`` raise. The
    :doc:`catalogue </reference/catalogue>` has the rules for label maps and for empty masks.

    >>> y_pred = torch.tensor([[[[1, 1, 1, 0]]], [[[0, 0, 1, 1]]]])
    >>> y = torch.tensor([[[[1, 0, 0, 0]]], [[[0, 0, 1, 1]]]])
    >>> dice = MeanDice()
    >>> dice.update((y_pred, y))
    >>> dice.compute(), dice.per_sample((y_pred, y)).tolist()
    (0.75, [0.5, 1.0])

    Args:
        include_background: Whether class 0 is scored. A mask with a single channel always is.
        reduction: "mean" gives a float. "mean_batch" gives a float64 tensor with each class's mean over the
            images, or a float if only one class is scored. "sum" and "sum_batch" add instead of averaging.
            For each image's own score, use ``per_sample``.
        num_classes: With it, any input with one channel is a label map of the classes 0 to
            ``num_classes - 1``.
        save_details: Keeps each image's scores for MONAI's ``MetricsSaver``, if the metric is attached by
            itself and not inside another metric. ``engine.state.metric_details[name]`` is then a float32
            tensor (images, classes), with the images of rank 0 first. That takes 4 bytes for each image and
            class, and every rank receives them all.
        return_with_label: With "mean_batch", makes the result a dict. True names the classes "label_0" and so
            on, and a list gives the names of the classes that are scored.
        ignore_empty: True leaves out a class that is not in an image's ``y``, and an image that has no class
            left. False scores such a class 1 if it is not in ``y_pred`` either, and otherwise 0. None acts as
            True, but ``compute`` warns if whole images are left out.
        unsupported: MONAI's ``get_not_nans``, ``ignore_index`` and ``per_component``, which are accepted only
            at their default values.
    """

    ignored_arguments = ("return_with_label",)

    def __init__(
        self,
        include_background: bool = True,
        reduction: str = "mean",
        num_classes: int | None = None,
        output_transform: Callable[..., Any] = identity,
        save_details: bool = True,
        return_with_label: bool | Sequence[str] = False,
        *,
        ignore_empty: bool | None = None,
        device: Device = "cpu",
        group: GroupLike = None,
        **unsupported: Any,
    ) -> None:
        self.return_with_label = _check_labels(return_with_label)
        super().__init__(
            include_background,
            reduction,
            num_classes,
            output_transform,
            save_details,
            device,
            group,
            unsupported,
        )
        self._choose_for_empty(ignore_empty)

    def formula(self, total: Totals) -> Any:
        result, names = super().formula(total), self.return_with_label
        if self.reduction != "mean_batch" or not names:
            return result
        means = [result] if isinstance(result, float) else result.tolist()
        if names is True:
            names = [f"label_{place + (not self.include_background)}" for place in range(len(means))]
        if len(names) != len(means):
            raise ValueError(f"return_with_label has {len(names)} names, but {len(means)} classes are scored")
        return dict(zip(names, means, strict=True))

    def _ratio(self, predicted: torch.Tensor, true: torch.Tensor, both: torch.Tensor) -> torch.Tensor:
        return 2 * both / (predicted + true)


class MeanIoU(_Overlap):
    """The intersection over union of each image, averaged over the image's classes and then over the images.

    ::

        TP / (TP + FP + FN), from the voxels of one class in one image

    `mIoU` pools the voxels of all images instead, which gives another number. The inputs, the result and the
    arguments are those of `MeanDice`, except that there is no ``return_with_label``.

    >>> y_pred, y = torch.tensor([[[[0, 1, 1, 2]]]]), torch.tensor([[[[0, 1, 2, 2]]]])
    >>> iou = MeanIoU(reduction="mean_batch", num_classes=3)
    >>> iou.update((y_pred, y))
    >>> iou.compute().tolist()
    [1.0, 0.5, 0.5]
    """

    def __init__(
        self,
        include_background: bool = True,
        reduction: str = "mean",
        output_transform: Callable[..., Any] = identity,
        save_details: bool = True,
        *,
        ignore_empty: bool | None = None,
        num_classes: int | None = None,
        device: Device = "cpu",
        group: GroupLike = None,
        **unsupported: Any,
    ) -> None:
        super().__init__(
            include_background,
            reduction,
            num_classes,
            output_transform,
            save_details,
            device,
            group,
            unsupported,
        )
        self._choose_for_empty(ignore_empty)

    def _ratio(self, predicted: torch.Tensor, true: torch.Tensor, both: torch.Tensor) -> torch.Tensor:
        return both / (predicted + true - both)


def _check_labels(names: Any) -> bool | tuple[str, ...]:
    if isinstance(names, bool):
        return names
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not is_list or len(set(names)) < len(names):
        raise ValueError(f"return_with_label must be a bool or a list of distinct strings, got {names!r}")
    return tuple(names)
