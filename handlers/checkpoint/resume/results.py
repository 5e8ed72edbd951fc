"""``state.output`` and ``state.metrics``, which handlers read before a resumed run has taken a step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine

from ..payload import leaves
from .companions import evaluators_of

_MOST_ELEMENTS = 1 << 16


def collect_results(trainer: Engine) -> dict[str, Any]:
    """This rank's, as far as they are small and plain. Every rank receives those of all."""
    output = trainer.state.output
    metrics = [
        {name: value for name, value in engine.state.metrics.items() if _is_small({name: value})}
        for engine in (trainer, *evaluators_of(trainer))
    ]
    if isinstance(output, Mapping):
        output = {name: value for name, value in output.items() if _is_small({name: value})}
    return {"output": output if _is_small(output) else None, "metrics": metrics}


def restore_results(trainer: Engine, results: Mapping[str, Any]) -> None:
    trainer.state.output = results["output"]
    for engine, metrics in zip((trainer, *evaluators_of(trainer)), results["metrics"], strict=False):
        engine.state.metrics.update(metrics)


def _is_small(value: Any) -> bool:
    elements = 0
    for place, leaf in leaves(value):
        is_tensor = isinstance(leaf, torch.Tensor)
        is_plain = leaf is None or isinstance(leaf, str | int | float | np.integer | np.floating)
        elements += leaf.numel() if is_tensor else 1
        has_plain_keys = all(type(key) in (str, int) for key in place)
        if not ((is_tensor or is_plain) and has_plain_keys and elements <= _MOST_ELEMENTS):
            return False
    return True
