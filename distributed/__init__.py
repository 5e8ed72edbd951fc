"""Starts ranks, shares data and values among them, and averages their gradients, on any backend."""

from .data.evaluation import eval_loader
from .data.training import train_loader
from .discovery import local, world
from .errors import (
    DeadlineError,
    LateRankWarning,
    MismatchError,
    OutOfStepError,
    RankFailedError,
    RankLostError,
)
from .group import Group
from .horovod_config import horovod_env
from .launcher.launch import launch
from .models.parallel import parallelize

__all__ = [
    "DeadlineError",
    "Group",
    "LateRankWarning",
    "MismatchError",
    "OutOfStepError",
    "RankFailedError",
    "RankLostError",
    "eval_loader",
    "horovod_env",
    "launch",
    "local",
    "parallelize",
    "train_loader",
    "world",
]
