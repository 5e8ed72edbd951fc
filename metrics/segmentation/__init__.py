"""Segmentation, scored for each image, with MONAI's inputs and arguments."""

from .distances import HausdorffDistance, SurfaceDistance
from .overlap import MeanDice, MeanIoU

__all__ = ["HausdorffDistance", "MeanDice", "MeanIoU", "SurfaceDistance"]
