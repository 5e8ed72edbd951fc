"""`Predictions`: a table with a row for each sample, from all ranks."""

from .handler import Predictions

__all__ = ["Predictions"]
