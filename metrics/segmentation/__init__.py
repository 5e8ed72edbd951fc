"""Segmentation, scored for each image."""

__all__ = []
