"""Metrics of torchmetrics, as ours."""

__all__ = []
