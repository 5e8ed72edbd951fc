"""Metrics as users write them for ignite, on either base."""

import importlib

import torch
from ignite.exceptions import NotComputableError


def mean_error_on(package):
    """The class of the mean absolute error, from the module `metric` of that package."""
    module = importlib.import_module(f"{package}.metrics.metric")

    class MeanError(module.Metric):
        _state_dict_all_req_keys = ("_sum", "_rows")

        def __init__(self, scale=1, output_transform=lambda output: output, device="cpu"):
            self.scale = scale
            super().__init__(output_transform=output_transform, device=device)

        @module.reinit__is_reduced
        def reset(self):
            self._sum, self._rows = torch.tensor(0.0, device=self._device), 0
            super().reset()

        @module.reinit__is_reduced
        def update(self, output):
            y_pred, y = output
            self._sum += (y - y_pred).abs().sum().to(self._device)
            self._rows += y.shape[0]

        @module.sync_all_reduce("_sum", "_rows:SUM")
        def compute(self):
            if not self._rows:
                raise NotComputableError("MeanError has no rows")
            return self.scale * self._sum.item() / self._rows

    return MeanError


MeanError = mean_error_on("instep")
