"""Metrics of torchmetrics, as ours."""

from .metric import from_torchmetrics

__all__ = ["from_torchmetrics"]
