"""`Checkpoint` with a folder of its own, which gets its objects when it is called."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from ...distributed.discovery import GroupLike
from ..engine.scores import ScoreSource
from .handler import Checkpoint
from .stores.disk_saver import DiskSaver


class ModelCheckpoint(Checkpoint):
    """A `Checkpoint` and a `DiskSaver` in one, with the arguments of ignite's ModelCheckpoint.

    Give it the objects to save with ``engine.add_event_handler(event, handler, to_save)``, as in ignite.
    To use ``attach`` or ``resume=True``, pass ``to_save=`` instead.

    Example:
        >>> import tempfile, torch
        >>> from ignite.engine import Events
        >>> trainer, model = Engine(lambda engine, batch: None), torch.nn.Linear(1, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     handler = ModelCheckpoint(folder, "run")
        ...     _ = trainer.add_event_handler(Events.EPOCH_COMPLETED, handler, {"model": model})
        ...     _ = trainer.run(range(10), max_epochs=2)
        ...     os.listdir(folder)
        ['run_model_20.pt']

    ``dirname``, ``atomic``, ``require_empty``, ``create_dir`` and ``kwargs`` are the arguments of
    `DiskSaver`, and the others are those of `Checkpoint`. With ``resume=True`` the folder need not be empty.
    """

    def __init__(
        self,
        dirname: str | os.PathLike[str],
        filename_prefix: str = "",
        score_function: ScoreSource | None = None,
        score_name: str | None = None,
        n_saved: int | None = 1,
        atomic: bool = True,
        require_empty: bool = True,
        create_dir: bool = True,
        global_step_transform: Callable[[Engine, Any], Any] | None = None,
        filename_pattern: str | None = None,
        include_self: bool = False,
        greater_or_equal: bool = False,
        save_on_rank: int = 0,
        *,
        to_save: Mapping[str, Any] | None = None,
        mode: str = "max",
        resume: bool = False,
        sharded: bool | None = None,
        background: bool = False,
        group: GroupLike = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            {} if to_save is None else to_save,
            DiskSaver(dirname, atomic, create_dir, require_empty and not resume, save_on_rank, **kwargs),
            filename_prefix,
            score_function,
            score_name,
            n_saved,
            global_step_transform,
            filename_pattern,
            include_self,
            greater_or_equal,
            save_on_rank,
            mode=mode,
            resume=resume,
            sharded=sharded,
            background=background,
            group=group,
        )

    def __call__(self, engine: Engine, to_save: Mapping[str, Any] | None = None) -> None:
        if to_save is not None:
            self.to_save = to_save
        super().__call__(engine)
