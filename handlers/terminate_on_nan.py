"""Stops all ranks at the step where any of them sees a NaN or an infinity."""

import cmath
from collections.abc import Callable, Sequence
from numbers import Number, Rational
from typing import Any, cast

import numpy as np
import torch
from ignite.engine import Engine, Events

from ..common.arguments import check_callable, identity
from ..common.nested import leaves, spell
from ..distributed.backends.torch.dtensors import is_dtensor, summaries_of_shards
from ..distributed.discovery import GroupLike, channel_of
from .engine.lockstep import gather_at_event
from .engine.phases import Phase, keep_in_order
from .engine.run import Run
from .engine.stopping import logger, reason_from

_NAME = "TerminateOnNan"


class TerminateOnNan:
    """Stops the run on all ranks at the step whose output holds a NaN or an infinity on any rank.

    `Preemption` and a `Checkpoint` with ``resume=True`` usually save when a run stops. After this stop they
    do not, so the next run continues from the last good file.

    Each check communicates with all ranks once, and waits for the device. If your steps are very short,
    check less often: ``attach(trainer, event=Events.ITERATION_COMPLETED(every=50))``.

    Example:
        >>> trainer = Engine(lambda engine, loss: {"loss": loss})
        >>> TerminateOnNan().attach(trainer)
        >>> state = trainer.run([1.0, float("nan"), 0.8])
        >>> state.iteration, state.stop_reason.message
        (2, "output['loss'] has a NaN on rank 0")

    Args:
        output_transform: Picks what to check from ``engine.state.output``: a number, a tensor or a NumPy
            array, or lists, tuples and dicts of them. Strings and None inside those are skipped.
        group: The ranks that stop together, by default all.
    """

    logger = logger
    _phase = Phase.STOP

    def __init__(self, output_transform: Callable[[Any], Any] = identity, *, group: GroupLike = None) -> None:
        check_callable("output_transform", output_transform)
        self._output_transform, self._group = output_transform, group

    def attach(self, engine: Engine, *, event: Any = Events.ITERATION_COMPLETED) -> None:
        """Attaches the handler to a trainer. Call it on every rank.

        Args:
            engine: An engine that takes equally many steps on each rank.
            event: When to check. By default, after every step.
        """
        Run.of(engine).engine.add_event_handler(event, self)
        keep_in_order(engine)

    def __call__(self, engine: Engine) -> None:
        """Checks the engine's latest output. Every rank must call it at the same step."""
        run, channel = Run.of(engine), channel_of(self._group)
        with channel.guard(_NAME):
            output = self._output_transform(engine.state.output)
            if output is None:
                raise TypeError(f"{_NAME} has nothing to check: the output is None. Return the loss.")
            finding = _first_finding(output)
        if reason := reason_from(_NAME, gather_at_event(engine, channel, _NAME, finding)):
            run.stop(reason, channel.rank, log=self.logger)


def _first_finding(output: Any, name: str = "output") -> str | None:
    findings = (_finding(value, f"{name}{spell(keys)}") for keys, value in leaves(output))
    # All of them, since looking at a DTensor takes the other ranks of its mesh.
    return next(filter(None, list(findings)), None)


def _worst_in(shard: torch.Tensor) -> torch.Tensor:
    """A NaN or an infinity if the shard has one, and otherwise 0."""
    return torch.where(shard.isnan().any(), torch.nan, torch.where(shard.isinf().any(), torch.inf, 0.0))[None]


def _finding(value: Any, path: str) -> str | None:
    if value is None or isinstance(value, str | bytes | Rational | np.bool_):
        return None
    if isinstance(value, Sequence):
        return _first_finding(list(value), path)

    if is_dtensor(value):
        value = summaries_of_shards(value, _worst_in)
    library: Any
    if isinstance(value, torch.Tensor):
        library, is_finite = torch, torch.isfinite(value).all()
    elif isinstance(value, np.ndarray):
        library, is_finite = np, value.dtype.kind not in "fc" or np.isfinite(value).all()
    elif isinstance(value, Number):
        library, value = np, complex(cast(Any, value))
        is_finite = cmath.isfinite(value)
    else:
        raise TypeError(
            f"{_NAME} checks numbers, tensors and arrays, but {path} is a {type(value).__name__}. "
            "Pick out the loss with output_transform."
        )
    return None if is_finite else f"{path} has {'a NaN' if library.isnan(value).any() else 'an infinity'}"
