"""Places for checkpoints."""

import os
from typing import Any

from ignite.handlers import DiskSaver as IgniteDiskSaver

from ...engine.internals import writes_atomically
from .base import Store
from .callback import CallbackStore
from .disk import DiskStore
from .disk_saver import DiskSaver


def store_for(save_handler: Any, save_on_rank: int) -> Store:
    """A folder that is given as a path may hold earlier runs and other handlers' files."""
    if isinstance(save_handler, str | os.PathLike):
        return DiskStore(DiskSaver(save_handler, require_empty=False, save_on_rank=save_on_rank))
    if type(save_handler) is IgniteDiskSaver:
        old, atomic = save_handler, writes_atomically(save_handler)
        return DiskStore(DiskSaver(old.dirname, atomic, True, False, old.save_on_rank, **old.kwargs))
    if isinstance(save_handler, DiskSaver):
        return DiskStore(save_handler)
    if not callable(save_handler):
        raise TypeError(f"save_handler must be a folder, a DiskSaver or a callable, got {save_handler!r}")
    return CallbackStore(save_handler)
