"""Any function of all the predictions and targets."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from ignite.metrics.epoch_metric import EpochMetricWarning

from ...common.arguments import check_callable, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch, Inputs, shapes_of
from ..core.metric import Device, Metric, Terms, Totals
from ..core.tensors import rows_with_nan
from ..statistics import NaNs, Samples

__all__ = ["EpochMetric", "EpochMetricWarning"]


@dataclass(frozen=True)
class _AnyPairs(Inputs):
    """``(y_pred, y)`` with equally many rows. A column ``(N, 1)`` becomes ``(N,)``."""

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        if len(y_pred) != len(y) or not (y_pred.numel() and y.numel()):
            raise ValueError(f"y_pred and y must have a row for each sample, got {shapes_of(*tensors)}")
        return " and ".join(
            f"{name} of {tensor.dtype} with rows of shape {tuple(_squeezed(tensor).shape[1:])}"
            for name, tensor in (("y_pred", y_pred), ("y", y))
        )

    def read(self, *tensors: torch.Tensor) -> Batch:
        return Batch(*map(_squeezed, tensors))


class EpochMetric(Metric):
    """``compute_fn(y_pred, y)``, on the samples of all ranks. Its memory grows with them.

    Every rank calls the function, with the rows sorted by their values and not in the order of their
    arrival. So the result is the same at any world size, unless the function is random. A function
    that relies on the order needs the position as a column of ``y``.

    >>> metric = EpochMetric(lambda y_pred, y: (y - y_pred).abs().median().item())
    >>> metric.update(([1.0, 2.0], [2.0, 9.0]))
    >>> metric.update(([3.0], [5.0]))
    >>> metric.compute()
    2.0

    Args:
        compute_fn: Gets both tensors on ``device``. NaN in ``y`` is left for it to deal with.
        check_compute_fn: Try the function on the first batch, and warn if it raises. A batch on an
            accelerator is not tried, since that would wait for the device.
    """

    inputs = _AnyPairs()

    def __init__(
        self,
        compute_fn: Callable[[torch.Tensor, torch.Tensor], Any],
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = True,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        check_callable("compute_fn", compute_fn)
        self.compute_fn, self._check_compute_fn = compute_fn, check_compute_fn
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def reset(self) -> None:
        super().reset()
        self._wants_trial = self._check_compute_fn

    def update(self, output: Any) -> None:
        super().update(output)
        if self._wants_trial:
            self._try_on(*self.inputs.unpack(output))

    def terms(self, batch: Batch) -> Terms:
        y_pred, y = batch.tensors
        return {"samples": Samples(y_pred, y), "nan": NaNs(rows_with_nan(y_pred))}

    def formula(self, total: Totals) -> Any:
        return self.compute_fn(*(column.to(self._device) for column in total.samples))

    def _try_on(self, y_pred: torch.Tensor, y: torch.Tensor) -> None:
        self._wants_trial = len(y) == 0
        if len(y) and y_pred.is_cpu and y.is_cpu:
            try:
                self.compute_fn(*(_squeezed(t).detach().to(self._device, copy=True) for t in (y_pred, y)))
            except Exception as error:
                warnings.warn(f"compute_fn failed on the first batch: {error}", EpochMetricWarning, 3)


def _squeezed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor
