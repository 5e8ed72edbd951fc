"""What the handlers that report make of an engine's output and metrics."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from ignite.engine import Engine

from ...common.nested import map_leaves
from ...distributed.backends.torch.dtensors import is_dtensor, without_communication
from .results import each_once


def is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 0 and not value.is_complex()
    return isinstance(value, Real)


def numbers_in(output: Any) -> dict[str, Any]:
    """What is worth showing of a step's output: a lone number, as the loss, or the numbers in a dict."""
    if isinstance(output, list) and output and isinstance(output[0], Mapping):
        # MONAI splits the output by sample, and gives each a copy of the batch's loss.
        output = output[0].get("loss")
    if isinstance(output, Mapping):
        return {str(name): value for name, value in output.items() if is_number(value)}
    return {"loss": output} if is_number(output) else {}


def known_to_this_rank(values: Mapping[str, Any]) -> dict[str, Any]:
    """With plain tensors for DTensors. A rank that reports alone cannot gather one, and leaves it out."""

    def plain(name: str, value: Any) -> Any:
        if not is_dtensor(value):
            return value
        if (known := without_communication(value)) is None:
            warnings.warn(
                f"{name} is not reported, since it is a DTensor of which one rank holds only a part. Let the "
                "step return its full_tensor().",
                stacklevel=1,
            )
        return known

    known = {name: map_leaves(partial(plain, name), value) for name, value in values.items()}
    return {name: value for name, value in known.items() if value is not None or values[name] is None}


def named(transformed_output: Any) -> Mapping[str, Any]:
    return transformed_output if isinstance(transformed_output, Mapping) else {"output": transformed_output}


def check_names(argument: str, names: Any) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of strings, got {names!r}")
    return list(names)


class MetricChoice:
    """The metrics that ``metric_names`` asks for: "all", a list of names, or None for none."""

    def __init__(self, metric_names: str | Iterable[str] | None) -> None:
        self._names = None if metric_names == "all" else check_names("metric_names", metric_names or [])
        self._unseen = set(self._names or ())

    def read(self, engine: Engine) -> dict[str, Any]:
        metrics = engine.state.metrics
        if self._names is not None:
            self._unseen -= metrics.keys()
            return {name: metrics[name] for name in self._names if name in metrics}
        return each_once(metrics, engine)

    def warn_of_unseen(self, engine: Engine) -> None:
        """For the end of an epoch or a run, since many metrics have no value before."""
        if unseen := sorted(self._unseen - engine.state.metrics.keys()):
            warnings.warn(
                f"metric_names has {unseen}, but the engine's metrics are {list(engine.state.metrics)}",
                stacklevel=1,
            )
        self._unseen.clear()
