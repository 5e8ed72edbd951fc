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

from . import _exports_checkpoint, _exports_reporting, _exports_stopping

for _family in (_exports_checkpoint, _exports_reporting, _exports_stopping):
    globals().update({name: getattr(_family, name) for name in _family.__all__})
    __all__ += _family.__all__
