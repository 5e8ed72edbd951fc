"""The values that a progress bar shows of an engine."""

from typing import Any

import numpy as np
import torch
from ignite.engine import Engine

from ...common.arguments import check_callable
from ...common.nested import leaves, map_leaves
from ...common.results import Slices
from ..engine.outputs import MetricChoice, check_names, known_to_this_rank, named, numbers_in
from ..engine.results import value_of
from ..engine.text import printable

_MOST_SLICES = 10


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
        return _numbers_and_words(known_to_this_rank(values))


def _numbers_and_words(values: dict[str, Any]) -> dict[str, Any]:
    """Matrices, curves, bounds and a long list of slices have no place on one line."""

    def is_too_big(value: Any) -> bool:
        return hasattr(value, "thresholds") or (isinstance(value, Slices) and len(value) > _MOST_SLICES)

    def as_plain(value: Any) -> Any:
        value = value_of(value)
        is_small = isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim <= 1
        return value.tolist() if is_small else value

    flat = leaves(map_leaves(as_plain, values, is_leaf=is_too_big, plain=True), is_too_big)
    return {
        "_".join(map(printable, keys)): value for keys, value in flat if isinstance(value, int | float | str)
    }
