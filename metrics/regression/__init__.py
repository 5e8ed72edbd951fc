"""Regression metrics, under the names of ignite.metrics.regression."""

from .relative import FractionalBias

__all__ = ["FractionalBias"]
