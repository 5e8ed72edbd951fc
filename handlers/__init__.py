"""Engine handlers that stop together, save together and log once."""

from .early_stopping import EarlyStopping
from .evaluation import evaluate
from .stopping import StopReason
from .validation import Validation

__all__ = [
    "EarlyStopping",
    "StopReason",
    "Validation",
    "evaluate",
]
