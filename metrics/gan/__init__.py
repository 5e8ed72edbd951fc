"""Metrics of generated images."""

__all__ = []
