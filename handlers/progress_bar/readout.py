"""The values that a progress bar shows of an engine."""

from typing import Any

import numpy as np
import torch
from ignite.engine import Engine

from ...common.arguments import check_callable
from ...common.nested import leaves, map_leaves
from ..engine.outputs import MetricChoice, check_names, known_to_this_rank, named, numbers_in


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
    """Matrices and curves have no place on one line."""

    def is_curve(value: Any) -> bool:
        return hasattr(value, "thresholds")

    def as_plain(value: Any) -> Any:
        is_small = isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim <= 1
        return value.tolist() if is_small else value

    flat = leaves(map_leaves(as_plain, values, is_leaf=is_curve, plain=True), is_curve)
    return {"_".join(map(str, keys)): value for keys, value in flat if isinstance(value, int | float | str)}
