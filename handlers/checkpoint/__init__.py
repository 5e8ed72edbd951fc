"""Saving and resuming. What does not depend on ranks is ignite's own, so the two can be mixed."""

from ignite.handlers import global_step_from_engine
from ignite.handlers.checkpoint import BaseSaveHandler, CheckpointEvents

from .handler import Checkpoint
from .model_checkpoint import ModelCheckpoint
from .stores.disk_saver import DiskSaver

__all__ = [
    "BaseSaveHandler",
    "Checkpoint",
    "CheckpointEvents",
    "DiskSaver",
    "ModelCheckpoint",
    "global_step_from_engine",
]
