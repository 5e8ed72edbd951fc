"""Engine handlers that stop together, save together and log once."""

from .checkpoint import (
    BaseSaveHandler,
    Checkpoint,
    CheckpointEvents,
    DiskSaver,
    ModelCheckpoint,
    global_step_from_engine,
)
from .early_stopping import EarlyStopping
from .evaluation import evaluate
from .gpu_stats import GpuStats
from .preemption import Preemption
from .progress_bar import ProgressBar
from .rank_zero import RankZero
from .stopping import StopReason
from .tensorboard.handler import TensorBoard
from .terminate_on_nan import TerminateOnNan
from .time_limit import TimeLimit
from .validation import Validation

__all__ = [
    "BaseSaveHandler",
    "Checkpoint",
    "CheckpointEvents",
    "DiskSaver",
    "EarlyStopping",
    "GpuStats",
    "ModelCheckpoint",
    "Preemption",
    "ProgressBar",
    "RankZero",
    "StopReason",
    "TensorBoard",
    "TerminateOnNan",
    "TimeLimit",
    "Validation",
    "evaluate",
    "global_step_from_engine",
]
