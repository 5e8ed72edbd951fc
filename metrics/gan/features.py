"""The base of the metrics that see images through a network."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from ignite.metrics.gan.utils import InceptionModel
from torch import nn

from ...common.arguments import check_int, identity
from ...common.optional import require
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch, Inputs, shapes_of
from ..core.metric import Device, Metric
from ..core.modes import without_grad
from ..core.tensors import as_batch
from ..transfers import to_device

_IMAGENET_CLASSES = 1000
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout


@dataclass(frozen=True)
class Features(Inputs):
    """Runs the network as a batch arrives, since its weights may have changed by the time of a fold."""

    pick_images: Callable[[Any], tuple[torch.Tensor, ...]]
    extract: Callable[[torch.Tensor], torch.Tensor]
    width: int

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        images = self.pick_images(output)
        # Not every network takes an empty batch.
        if not (images[0].shape[0] and images[-1].shape[0]):
            _check_equally_many(images)
            return images
        return tuple(map(self.extract, images))

    def check(self, *tensors: torch.Tensor) -> str:
        if any(each.ndim != 2 for each in tensors):
            raise ValueError(f"feature_extractor output must be a tensor of dim 2, got {shapes_of(*tensors)}")
        if any(each.shape[1] != self.width for each in tensors):
            wanted = f"num_features returned by feature_extractor should be {self.width}"
            raise ValueError(f"{wanted}, got {shapes_of(*tensors)}")
        _check_equally_many(tensors)
        return f"{self.width} features"

    def read(self, *tensors: torch.Tensor) -> Batch:
        """In float32 or float64."""
        return Batch(*(each if each.dtype is torch.float32 else each.double() for each in tensors))


def _check_equally_many(tensors: tuple[torch.Tensor, ...]) -> None:
    if tensors[0].shape[0] != tensors[-1].shape[0]:
        raise ValueError(
            f"The numbers of generated and real samples in a batch should be equal, got {shapes_of(*tensors)}"
        )


def _acts_as_in_training(layer: nn.Module) -> bool:
    if isinstance(layer, _DROPOUTS):
        return layer.training and layer.p > 0
    return isinstance(layer, _BATCH_NORMS) and layer.training


class FeatureMetric(Metric):
    """Its terms get the features. The network is not saved with its state, and all slices share it."""

    def __init__(
        self,
        num_features: int | None = None,
        feature_extractor: nn.Module | None = None,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        if num_features is None:
            if feature_extractor is not None:
                raise ValueError("Argument num_features must be provided, if feature_extractor is specified")
            feature = f"{type(self).__name__} without a feature_extractor"
            require("torchvision", feature=feature, install="pip install torchvision")
            num_features, feature_extractor = _IMAGENET_CLASSES, InceptionModel(False, device)
        self._num_features = self._checked_width(num_features)
        if feature_extractor is None:
            feature_extractor = nn.Identity()
        if not isinstance(feature_extractor, nn.Module):
            raise TypeError(
                f"Argument feature_extractor must be of type torch.nn.Module, got {type(feature_extractor)}"
            )
        self._feature_extractor = feature_extractor.to(device)
        super().__init__(output_transform, device, group=group)

    @property
    def inputs(self) -> Inputs:  # pyright: ignore[reportIncompatibleVariableOverride]
        return Features(self._pick_images, self._extract_features, self._num_features)

    @staticmethod
    def _pick_images(output: Any) -> tuple[torch.Tensor, ...]:
        raise NotImplementedError

    @staticmethod
    def _checked_width(num_features: int) -> int:
        return check_int("num_features", num_features, 1)

    def _extract_features(self, inputs: torch.Tensor) -> torch.Tensor:
        """It has ignite's name, since subclasses replace it."""
        if type(self._feature_extractor) is nn.Identity:
            return inputs
        if any(map(_acts_as_in_training, self._feature_extractor.modules())):
            warnings.warn(
                f"The feature_extractor of {type(self).__name__} has BatchNorm or Dropout in training mode, "
                "so an image's features depend on its batch or on chance. Call the extractor's eval().",
                stacklevel=1,
            )
        features = without_grad(self._feature_extractor, to_device(inputs.detach(), self._device))
        if not isinstance(features, torch.Tensor):
            raise TypeError(
                f"feature_extractor must return a tensor, got {type(features).__name__}. "
                "If it gives further outputs while it trains, call its eval()."
            )
        return as_batch(features, "The result of feature_extractor")
