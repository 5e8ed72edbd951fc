"""Evaluation on all ranks, alone or during training."""

from .evaluate import evaluate
from .validation import Validation

__all__ = ["Validation", "evaluate"]
