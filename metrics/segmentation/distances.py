"""Distances between the predicted and the true surface of each image."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from ...common.arguments import check_choice, check_number, identity
from ...distributed.discovery import GroupLike
from ..core.metric import Device, Terms, Totals
from ..core.settings import ReadOnly, Setting
from ..statistics import Invalid
from . import surfaces
from .base import ImageMetric, check_bool, share_of_images
from .inputs import CountedBatch, MaskBatch, Spaced
from .masks import Overlaps, mask_of_class
from .spacing import Spacing, WithSpacing, check_sizes, is_column, with_spacing


def _check_empty_distance(name: str, value: Any) -> float | None:
    if value is None:
        return None
    return math.nan if isinstance(value, Real) and value != value else check_number(name, value, 0)


def _check_percentile(name: str, value: Any) -> float | None:
    if value is not None and check_number(name, value, 0) > 100:
        raise ValueError(f"{name} must be from 0 to 100, got {value}")
    return None if value is None else float(value)


class _Distance(ImageMetric):
    distance_metric = ReadOnly(lambda metric: metric._distance_metric)
    spacing = ReadOnly(lambda metric: metric._spacing)
    empty_distance = Setting(_check_empty_distance, needs_reset=True)

    def _set_up(self, distance_metric: str, spacing: Spacing, empty_distance: float | None) -> None:
        check_choice("distance_metric", distance_metric, ("euclidean", "chessboard", "taxicab"))
        if spacing is not None and distance_metric != "euclidean":
            raise ValueError(
                f"The {distance_metric} distance counts voxels, so it takes no spacing. "
                'Leave that out, or use distance_metric="euclidean".'
            )
        self._distance_metric, self._spacing, self.empty_distance = distance_metric, spacing, empty_distance
        self._reads_columns = is_column(spacing)
        self._sizes = check_sizes(None if self._reads_columns else spacing)
        axes = len(self._sizes) if len(self._sizes) > 1 else None
        self.inputs = replace(self.inputs, axes=axes, has_spacing=self._reads_columns)
        if self._reads_columns:
            self._output_transform = WithSpacing(self._output_transform, self.spacing)
        # A missing SciPy should show now, and not at the first validation.
        surfaces.scipy("ndimage")

    def _between(self, predicted: np.ndarray, true: np.ndarray, spacing: np.ndarray) -> float:
        """The score of two surfaces."""
        raise NotImplementedError

    def _distances(
        self, predicted: np.ndarray, true: np.ndarray, spacing: np.ndarray, both_ways: bool
    ) -> list[np.ndarray]:
        directions = [(predicted, true), (true, predicted)][: 1 + both_ways]
        return [surfaces.distances(*each, self._distance_metric, spacing) for each in directions]

    def terms(self, batch: CountedBatch) -> Terms:
        terms = dict(super().terms(batch))
        if self._reads_columns:
            what = "images whose spacing is not finite and above 0"
            terms["bad spacing"] = Invalid(~_is_sound(batch.tensors[2]), what)
        return terms

    def _scores(self, batch: MaskBatch) -> torch.Tensor:
        (y_pred, y, *column), classes = batch.tensors, batch.classes
        overlaps = Overlaps(batch.overlaps.table.cpu())
        is_predicted, is_true = overlaps.counts[:2].numpy() > 0
        if_empty = math.inf if self.empty_distance is None else self.empty_distance
        scores = np.where(is_predicted | is_true, if_empty, math.nan)
        sizes = column[0].cpu().double().numpy() if column else self._sizes
        spacings = np.broadcast_to(sizes, (len(y), y.ndim - 2))
        # An image with bad values is reported, and not measured.
        is_sound = _is_sound(spacings) & ~overlaps.strays.numpy().any(1)
        scores[~is_sound] = 0
        for image, place in np.argwhere(is_predicted & is_true & is_sound[:, None]).tolist():
            masks = (mask_of_class(side, classes, image, classes[place]) for side in (y_pred, y))
            scores[image, place] = self._between(*surfaces.surfaces_of(*masks), spacings[image])
        return torch.from_numpy(scores).to(y.device)

    def _warn_of_empty_masks(self, total: Totals) -> None:
        if self.empty_distance is not None:
            return
        if total.infinite:
            self._warn(
                f"is infinite in {share_of_images(total.infinite, total)}, where a class is in only one of "
                "y_pred and y. Pass empty_distance= with a penalty for that, such as the images' diagonal, "
                "or with nan to leave it out. per_sample tells which images they are."
            )
        if total.left_out:
            self._warn(
                f"leaves out {share_of_images(total.left_out, total)}, whose y_pred and y are both empty. "
                "If that is meant, pass any empty_distance=. With inf, no result changes."
            )

    def _parts_of(self, output: Any) -> list[Any]:
        # An update by hand has not been through the transform.
        if self._reads_columns and not isinstance(output, Spaced):
            output = with_spacing(output, self.spacing, output)
        return super()._parts_of(output)


class HausdorffDistance(_Distance):
    """The Hausdorff distance between the predicted and the true surface, averaged over classes and images.

    It is the largest distance from a voxel of one surface to the nearest voxel of the other. A mask's surface
    is its voxels that share a face with the outside. The scores are averaged over each image's classes, and
    then over the images.

    The inputs, the result and the arguments that are not listed here are those of `MeanDice`, but class 0 is
    left out by default. It needs SciPy, which the extra ``surfaces`` installs.

    >>> y_pred, y = torch.tensor([[[[1, 1, 1, 1, 0]]]]), torch.tensor([[[[1, 1, 0, 0, 0]]]])
    >>> distance = HausdorffDistance(spacing=(1.0, 1.5))
    >>> distance.update((y_pred, y))
    >>> distance.compute()
    3.0

    It works on the host, so ``update`` waits for the device, and ``per_sample`` measures the surfaces again.
    With a ``spacing``, the last bit of a distance can depend on which of two equally near voxels SciPy finds,
    and so on its version.

    Args:
        distance_metric: "euclidean", "chessboard" or "taxicab". Only the first takes a ``spacing``.
        percentile: From 0 to 100, such as 95 for HD95. That percentile replaces the largest distance in each
            direction.
        directed: Measures only from ``y_pred`` to ``y``.
        spacing: The size of a voxel: a number, or one for each axis. If each image has its own, give a key of
            the output or a function of the output, with a row for each image. That is read before
            ``output_transform`` runs. By default distances are in voxels, and as in MONAI the spacing of a
            ``MetaTensor`` is not read.
        empty_distance: The score of a class that is in only one of an image's ``y_pred`` and ``y``. NaN
            leaves it out. A class that is in neither is always left out. By default the score is infinite, as
            in MONAI, and ``compute`` warns of that and of whole images that are left out.
    """

    percentile = Setting(_check_percentile, needs_reset=True)
    directed = Setting(check_bool, needs_reset=True)

    def __init__(
        self,
        include_background: bool = False,
        distance_metric: str = "euclidean",
        percentile: float | None = None,
        directed: bool = False,
        reduction: str = "mean",
        output_transform: Callable[..., Any] = identity,
        save_details: bool = True,
        *,
        spacing: Spacing = None,
        empty_distance: float | None = None,
        num_classes: int | None = None,
        device: Device = "cpu",
        group: GroupLike = None,
        **unsupported: Any,
    ) -> None:
        self.percentile, self.directed = percentile, directed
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
        self._set_up(distance_metric, spacing, empty_distance)

    def _between(self, predicted: np.ndarray, true: np.ndarray, spacing: np.ndarray) -> float:
        directions = self._distances(predicted, true, spacing, both_ways=not self.directed)
        return max(
            _percentile(each, 100 if self.percentile is None else self.percentile) for each in directions
        )


class SurfaceDistance(_Distance):
    """The mean distance from the predicted surface to the true one, averaged over classes and images.

    The inputs, the result, the limits and the other arguments are those of `HausdorffDistance`, except that
    there is no ``percentile`` and no ``directed``.

    >>> y_pred, y = torch.tensor([[[[1, 1, 1, 1, 0]]]]), torch.tensor([[[[1, 1, 0, 0, 0]]]])
    >>> distance = SurfaceDistance(spacing="mm")
    >>> distance.update({"y_pred": y_pred, "y": y, "mm": [[1.0, 2.0]]})
    >>> distance.compute()
    1.5

    Args:
        symmetric: Takes the mean over the voxels of both surfaces, each with its distance to the other
            surface. That is the average symmetric surface distance (ASSD).
    """

    symmetric = Setting(check_bool, needs_reset=True)

    def __init__(
        self,
        include_background: bool = False,
        symmetric: bool = False,
        distance_metric: str = "euclidean",
        reduction: str = "mean",
        output_transform: Callable[..., Any] = identity,
        save_details: bool = True,
        *,
        spacing: Spacing = None,
        empty_distance: float | None = None,
        num_classes: int | None = None,
        device: Device = "cpu",
        group: GroupLike = None,
        **unsupported: Any,
    ) -> None:
        self.symmetric = symmetric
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
        self._set_up(distance_metric, spacing, empty_distance)

    def _between(self, predicted: np.ndarray, true: np.ndarray, spacing: np.ndarray) -> float:
        distances = np.concatenate(self._distances(predicted, true, spacing, both_ways=self.symmetric))
        return math.fsum(distances[distances > 0].tolist()) / len(distances)


def _percentile(values: np.ndarray, percentile: float) -> float:
    """With linear interpolation. NumPy's own takes longer than a small image's distances."""
    below, share = divmod((len(values) - 1) * percentile / 100, 1)
    places = [int(below), min(int(below) + 1, len(values) - 1)]
    low, high = np.sort(values)[places].tolist()
    return low + (high - low) * share


def _is_sound(spacings: Any) -> Any:
    return ((spacings > 0) & (spacings < math.inf)).all(1)
