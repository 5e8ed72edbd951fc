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
from .engine.stopping import StopReason
from .evaluation.evaluate import evaluate
from .evaluation.validation import Validation
from .gpu_stats.handler import GpuStats
from .preemption.handler import Preemption
from .progress_bar.handler import ProgressBar
from .rank_zero import RankZero
from .tensorboard.handler import TensorBoard
from .terminate_on_nan import TerminateOnNan
from .time_limit import TimeLimit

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
