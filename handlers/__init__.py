"""Engine handlers that stop together, save together and log once.

What instep has not rewritten is ignite's own, so that one import line serves for both.
"""

from ignite.handlers import (
    BaseParamScheduler,
    BasicTimeProfiler,
    BatchSizeScheduler,
    ClearMLLogger,
    ConcatScheduler,
    CosineAnnealingScheduler,
    CyclicalScheduler,
    EMAHandler,
    EpochOutputStore,
    ExpStateScheduler,
    FastaiLRFinder,
    FBResearchLogger,
    HandlersTimeProfiler,
    LambdaStateScheduler,
    LinearCyclicalScheduler,
    LRScheduler,
    MLflowLogger,
    MultiStepStateScheduler,
    NeptuneLogger,
    ParamGroupScheduler,
    ParamScheduler,
    PiecewiseLinear,
    PiecewiseLinearStateScheduler,
    PolyaxonLogger,
    ReduceLROnPlateauScheduler,
    StateParamScheduler,
    StepStateScheduler,
    TensorboardLogger,
    Timer,
    VisdomLogger,
    WandBLogger,
    create_lr_scheduler_with_warmup,
)

from ..common.ignite_paths import mirror_package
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
from .evaluation import Validation, evaluate
from .every import Every
from .gpu_stats import GpuStats
from .predictions import Predictions
from .preemption import Preemption
from .progress_bar import ProgressBar
from .rank_zero import RankZero
from .tensorboard import TensorBoard
from .terminate_on_nan import TerminateOnNan
from .text_log import TextLog
from .time_limit import TimeLimit

__all__ = [
    "BaseParamScheduler",
    "BaseSaveHandler",
    "BasicTimeProfiler",
    "BatchSizeScheduler",
    "Checkpoint",
    "CheckpointEvents",
    "ClearMLLogger",
    "ConcatScheduler",
    "CosineAnnealingScheduler",
    "CyclicalScheduler",
    "DiskSaver",
    "EMAHandler",
    "EarlyStopping",
    "EpochOutputStore",
    "Every",
    "ExpStateScheduler",
    "FBResearchLogger",
    "FastaiLRFinder",
    "GpuStats",
    "HandlersTimeProfiler",
    "LRScheduler",
    "LambdaStateScheduler",
    "LinearCyclicalScheduler",
    "MLflowLogger",
    "ModelCheckpoint",
    "MultiStepStateScheduler",
    "NeptuneLogger",
    "ParamGroupScheduler",
    "ParamScheduler",
    "PiecewiseLinear",
    "PiecewiseLinearStateScheduler",
    "PolyaxonLogger",
    "Predictions",
    "Preemption",
    "ProgressBar",
    "RankZero",
    "ReduceLROnPlateauScheduler",
    "StateParamScheduler",
    "StepStateScheduler",
    "StopReason",
    "TensorBoard",
    "TensorboardLogger",
    "TerminateOnNan",
    "TextLog",
    "TimeLimit",
    "Timer",
    "Validation",
    "VisdomLogger",
    "WandBLogger",
    "create_lr_scheduler_with_warmup",
    "evaluate",
    "global_step_from_engine",
]

mirror_package("ignite.handlers", globals())
