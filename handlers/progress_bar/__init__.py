"""One progress bar for the whole job."""

from .handler import ProgressBar

__all__ = ["ProgressBar"]
