"""The TensorBoard handler and its arguments."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ignite.engine import Engine, Events

from ...common.arguments import check_callable, check_int
from ...common.optional import require
from ...common.urls import check_url, path_or_url
from ...distributed.discovery import GroupLike, channel_of
from ..engine import internals
from ..engine.outputs import MetricChoice, check_names
from ..engine.phases import Phase
from ..engine.reporting import add_on_rank_zero, at_every
from ..engine.run import Run


class TensorBoard:
    """Logs an engine from rank 0. All handlers with the same ``log_dir`` share one event file.

    Of a trainer it logs the output, the learning rates and the metrics. Of an evaluator it logs the
    metrics of each run, at its trainer's iteration. A vector gives a chart for each class. A square
    matrix, a ROC curve, a precision-recall curve and a result by slice give pictures.

    Args:
        log_dir: A folder, which is made at the first event, or an fsspec URL. To a URL the events go up
            as a new file once a minute, and at the end of the run.
        tag: The first part of each name. By default "train", "validation" for an evaluator that a
            trainer runs, and "evaluation" for one that runs alone.
        metric_names: "all", a list of names, or None.
        output_transform: Gives a value, or a dict of values, for the trainer's output. By default a
            number is logged as "loss", and so are the numbers in a dict, under their keys.
        global_step_transform: ``(engine, event) -> step``, in place of the trainer's iteration.
        state_attributes: Attributes of ``engine.state`` to log as well.
        optimizer: Whose learning rates to log. That of a MONAI trainer is found.
        hparams: Hyperparameters, for the HParams page. Dicts may be nested.
        class_names: Labels for the vectors and matrices that have as many classes.
        event: When to log a trainer, besides the end of each epoch and of the run.
        every: Log only every so many of these events.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        tag: str | None = None,
        metric_names: str | Sequence[str] | None = "all",
        output_transform: Callable[[Any], Any] | None = None,
        global_step_transform: Callable[[Engine, Any], int] | None = None,
        state_attributes: Sequence[str] | None = None,
        *,
        optimizer: Any = None,
        hparams: Mapping[str, Any] | None = None,
        class_names: Sequence[str] | None = None,
        event: Any = Events.ITERATION_COMPLETED,
        every: int = 1,
        group: GroupLike = None,
    ) -> None:
        for module in ("tensorboardX", "PIL"):
            require(module, feature="TensorBoard", install="pip install tensorboardX pillow")
        if not isinstance(log_dir, str | os.PathLike):
            raise TypeError(f"log_dir must be a path, got {log_dir!r}")
        if isinstance(place := path_or_url(log_dir), str):
            check_url(place)
        if not (tag is None or isinstance(tag, str)):
            raise TypeError(f"tag must be a string, got {tag!r}")
        if output_transform is not None:
            check_callable("output_transform", output_transform)
        if global_step_transform is not None:
            check_callable("global_step_transform", global_step_transform)
        if not (optimizer is None or hasattr(optimizer, "param_groups")):
            raise TypeError(f"optimizer must have param_groups, got {optimizer!r}")
        if not (hparams is None or isinstance(hparams, Mapping)):
            raise TypeError(f"hparams must be a dict, got {hparams!r}")
        self.class_names = [] if class_names is None else check_names("class_names", class_names)
        if len(set(self.class_names)) < len(self.class_names):
            raise ValueError(f"class_names must all differ, got {class_names!r}")
        self.log_dir, self.tag = place if isinstance(place, str) else place.resolve(), tag
        self.metrics = MetricChoice(metric_names)
        self.output_transform, self.global_step_transform = output_transform, global_step_transform
        self.state_attributes = check_names("state_attributes", state_attributes or [])
        self.optimizer, self.hparams = optimizer, hparams
        self.event, self._group = at_every(event, check_int("every", every, minimum=1)), group
        self._is_attached = False

    def attach(self, engine: Engine) -> None:
        """One handler may be attached to several engines, such as a trainer and its evaluator."""
        from .report import EngineReport

        report = EngineReport(self, Run.of(engine), is_first_engine=not self._is_attached)
        self._is_attached = True
        add_on_rank_zero(engine, Events.STARTED, report.before_restore, self._group, Phase.CLEAR)
        add_on_rank_zero(engine, Events.STARTED, report.after_restore, self._group)
        add_on_rank_zero(engine, Events.EPOCH_COMPLETED, report.at_epoch_end, self._group)
        add_on_rank_zero(engine, self.event, report.at_event, self._group)
        add_on_rank_zero(engine, Events.COMPLETED, report.at_end, self._group)
        if isinstance(self.log_dir, str):
            internals.around_each_run(engine, self._uploading_at_the_end)

    def _uploading_at_the_end(self) -> AbstractContextManager[None]:
        from .run_log import log_of

        return log_of(self.log_dir).in_use() if channel_of(self._group).rank == 0 else nullcontext()
