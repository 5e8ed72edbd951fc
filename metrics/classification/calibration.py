"""Calibration."""

__all__ = []
