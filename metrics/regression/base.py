"""The base of regression metrics in ignite's style."""

from abc import abstractmethod
from typing import Any

import torch

from ..core.ignite_style import reinit__is_reduced
from ..core.metric import Metric
from ..core.own_samples import NOTHING, own_samples
from .inputs import Scalars


class _BaseRegression(Metric):
    """Write ``reset``, ``_update`` and ``compute``. The name is ignite's."""

    inputs = Scalars()

    @reinit__is_reduced
    def update(self, output: Any) -> None:
        if (output := own_samples(output, self._group, self.inputs._has_rows)) is NOTHING:
            return
        tensors = self.inputs.unpack(output)
        self.inputs.check(*tensors)
        # Differences of unsigned integers would wrap around.
        y_pred, y = (each.detach() if each.is_floating_point() else each.double() for each in tensors)
        with torch.no_grad():
            self._update((y_pred.flatten(), y.flatten()))

    @abstractmethod
    def _update(self, output: tuple[torch.Tensor, torch.Tensor]) -> None:
        """Gets ``(y_pred, y)`` as floats of shape (N,)."""
