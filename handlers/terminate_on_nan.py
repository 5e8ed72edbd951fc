"""Stops all ranks at the step where any of them sees a NaN or an infinity."""

import cmath
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number, Rational
from typing import Any, cast

import numpy as np
import torch
from ignite.engine import Engine, Events

from ..distributed.arguments import check_callable
from ..distributed.discovery import GroupLike, channel_of
from .ordering import Phase, keep_in_order
from .stopping import clear_reason_at_start, reason_from, stop

_NAME = "TerminateOnNan"


def _unchanged(output: Any) -> Any:
    return output


class TerminateOnNan:
    """Stops the run on all ranks when the output of a step is not finite on some rank.

    Each call is one exchange, and waits for the device.

    Args:
        output_transform: Picks what to check from ``engine.state.output``: a number, a tensor or an
            array, or lists, tuples and dicts of them. Strings and None inside those are passed over.

    Example:
        >>> trainer = Engine(lambda engine, loss: {"loss": loss})
        >>> TerminateOnNan().attach(trainer)
        >>> state = trainer.run([1.0, float("nan"), 0.8])
        >>> state.iteration, state.stop_reason.message
        (2, "output['loss'] has a NaN on rank 0")
    """

    _phase = Phase.STOP

    def __init__(
        self, output_transform: Callable[[Any], Any] = _unchanged, *, group: GroupLike = None
    ) -> None:
        check_callable("output_transform", output_transform)
        self._output_transform, self._group = output_transform, group

    def attach(self, engine: Engine, *, event: Any = Events.ITERATION_COMPLETED) -> None:
        """Checks every step, unless ``event`` says when."""
        engine.add_event_handler(event, self)
        clear_reason_at_start(engine)
        keep_in_order(engine)

    def __call__(self, engine: Engine) -> None:
        clear_reason_at_start(engine)
        channel = channel_of(self._group)
        with channel.guard(_NAME):
            output = self._output_transform(engine.state.output)
            if output is None:
                raise TypeError(f"{_NAME} has nothing to check: the output is None. Return the loss.")
            finding = next(_findings(output, "output"), None)
        if reason := reason_from(_NAME, channel.gather(_NAME, finding)):
            stop(engine, reason, channel.rank)


def _findings(value: Any, path: str) -> Iterator[str]:
    if value is None or isinstance(value, str | bytes | Rational | np.bool_):
        return
    if isinstance(value, Mapping | Sequence):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _findings(item, f"{path}[{key!r}]")
        return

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
    if not is_finite:
        yield f"{path} has {'a NaN' if library.isnan(value).any() else 'an infinity'}"
