"""Thresholds of recall and of overlap, as arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..core.metric import Metric
from ..core.tensors import as_tensor, describe

Thresholds = Sequence[float] | torch.Tensor


def sorted_thresholds(name: str, thresholds: Any) -> torch.Tensor:
    """As float64 on the host, in rising order."""
    if isinstance(thresholds, str) or not isinstance(thresholds, Sequence | np.ndarray | torch.Tensor):
        raise TypeError(f"{name} must be a list or a tensor of numbers, got {describe(thresholds)}")
    tensor = as_tensor(list(thresholds) if isinstance(thresholds, Sequence) else thresholds, name)
    if tensor.ndim != 1 or not len(tensor):
        raise ValueError(f"{name} must be a flat list of one or more numbers, got {describe(tensor)}")
    values = np.sort(np.array(tensor.tolist(), np.float64))
    if not 0 <= values[0] <= values[-1] <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, got {values.tolist()}")
    return torch.from_numpy(values)


def compare_across_ranks(metric: Metric, **given: Any) -> None:
    """Ranks and saved states must agree on the values, in whatever form and order they came."""
    for name, thresholds in given.items():
        if thresholds is not None:
            metric._metric_identity.arguments[name] = repr(sorted_thresholds(name, thresholds).tolist())
