"""The values that a progress bar shows of an engine."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine

from ..distributed.arguments import check_callable
from .outputs import MetricChoice, check_names, named, numbers_in


class Readout:
    def __init__(self, metric_names: Any, output_transform: Any, state_attributes: Any) -> None:
        if output_transform is not None:
            check_callable("output_transform", output_transform)
        self.metrics, self._transform = MetricChoice(metric_names), output_transform
        self._attributes = check_names("state_attributes", state_attributes or [])
        self._shows_loss = metric_names is None and output_transform is None and state_attributes is None

    def read(self, engine: Engine) -> dict[str, Any]:
        values, output = self.metrics.read(engine), engine.state.output
        if self._shows_loss:
            values |= numbers_in(output)
        elif self._transform is not None and output is not None:
            values |= named(self._transform(output))
        values |= {name: getattr(engine.state, name, None) for name in self._attributes}
        return dict(pair for name, value in values.items() for pair in _flatten(str(name), value))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Numbers and words. Matrices and curves have no place on one line."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim <= 1:
        value = value.tolist()
    if isinstance(value, int | float | str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _flatten(f"{name}_{key}", part)
    elif isinstance(value, list | tuple) and not hasattr(value, "thresholds"):
        yield from _flatten(name, dict(enumerate(value)))
