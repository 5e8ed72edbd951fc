"""The peak signal-to-noise ratio."""

import math
from collections.abc import Callable
from typing import Any

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..core.inputs import PairBatch
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import Setting
from ..row_sums import divided
from .inputs import Images, check_scale

_LEAST_MSE = 1e-10


class PSNR(Metric):
    """The peak signal-to-noise ratio in decibels, averaged over the images, as a float.

    ::

        mean(10 log10(data_range² / (MSE + 1e-10)))

    MSE is the mean squared error of one image. It takes ``(y_pred, y)`` of one shape (N, ...). Both must be
    floats or both integers, since the two kinds are rarely on the same scale.

    >>> metric = PSNR(data_range=10)
    >>> metric.update(([[2.0, 4.0]], [[3.0, 3.0]]))
    >>> round(metric.compute(), 6)
    20.0

    Args:
        data_range: The largest value that a pixel can have minus the smallest, such as 1 or 255.
    """

    inputs = Images()
    terms_are_per_sample = True
    data_range = Setting(check_scale)

    def __init__(
        self,
        data_range: float,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self.data_range = data_range
        self._first_range = self.data_range
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        mse = divided(batch.squared_errors, math.prod(batch.tensors[0].shape[1:]))
        logs = (mse + _LEAST_MSE).log_()
        if self.data_range != self._first_range:
            logs -= 2 * math.log(self.data_range / self._first_range)
        return {"logs": batch._total_of(logs)}

    def formula(self, total: Totals) -> Any:
        return 20 * math.log10(self._first_range) - 10 * total.logs / total.count / math.log(10)
