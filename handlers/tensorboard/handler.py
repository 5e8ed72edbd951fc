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
    """Logs a trainer or an evaluator to TensorBoard, from rank 0.

    It needs ``pip install tensorboardX pillow``. For a trainer it logs the loss, the learning rates and each
    new metric. For an evaluator it logs the metrics of each run, at its trainer's iteration. A vector gives a
    chart for each class. A confusion matrix, a ROC curve, a precision-recall curve and a result by slice give
    pictures. All handlers with the same ``log_dir`` share one event file, and there is nothing to close.

    After a resume, TensorBoard shows each step once. A run that starts from step 0 hides all earlier runs in
    the folder, so give each experiment its own. The reference page "Handler rules" lists the tags, how each
    kind of result appears, and how uploads to a URL work.

    Example:
        >>> trainer, evaluator = Engine(lambda engine, batch: 0.5), Engine(lambda engine, batch: batch)
        >>> TensorBoard("runs/first", hparams={"lr": 0.1}, every=10).attach(trainer)
        >>> TensorBoard("runs/first", class_names=["cat", "dog"]).attach(evaluator)

    Args:
        log_dir: A folder, which is made at the first event, or an fsspec URL such as ``s3://bucket/logs``.
        tag: The first part of each name. By default it is "train" for a trainer, "validation" for an
            evaluator that a trainer runs, and "evaluation" for one that runs alone. Two evaluators of one
            trainer each need a tag of their own, and warn if their names collide.
        metric_names: The metrics to log: "all", a list of names, or None.
        output_transform: Turns the trainer's output into a value, or a dict of values, to log. By default an
            output that is a number is logged as "loss", and the numbers in a dict under their keys.
        global_step_transform: A function ``(engine, event) -> step``, in place of the trainer's iteration.
        state_attributes: Attributes of ``engine.state`` to log as well.
        optimizer: The optimizer whose learning rates to log. That of a MONAI trainer is found without it.
        hparams: Hyperparameters for the HParams page. Dicts may be nested.
        class_names: Labels for the vectors and matrices that have this many classes.
        event: When to log a trainer, besides the end of each epoch and of the run. With
            ``Events.EPOCH_COMPLETED`` it logs once an epoch.
        every: Log only at every n-th of these events. Reading the output waits for the device, so set this
            on a GPU or TPU.
        group: The group whose rank 0 writes, by default all ranks.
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
        """Logs ``engine``. One handler may be attached to several, such as a trainer and its evaluator."""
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
