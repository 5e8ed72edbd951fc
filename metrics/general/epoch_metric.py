"""Any function of all the predictions and targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from ignite.metrics.epoch_metric import EpochMetricWarning

from ...common.arguments import check_callable, check_choice, identity
from ...distributed.discovery import GroupLike
from ..core.inputs import Batch, Inputs, shapes_of
from ..core.metric import Device, Metric, Terms, Totals
from ..core.order import Places, data_set_order
from ..core.own_samples import NOTHING, own_samples
from ..core.state import State
from ..core.tensors import rows_with_nan, unpack_pair
from ..statistics import NaNs, Samples
from .epoch_trial import Trial

__all__ = ["EpochMetric", "EpochMetricWarning"]

_IN_ORDER = ", in the data set's order"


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


@dataclass(frozen=True)
class _PlacedPairs(_AnyPairs):
    """``(y_pred, y, places)``, which the metric has unpacked itself."""

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        return output

    def check(self, *tensors: torch.Tensor) -> str:
        return super().check(*tensors[:2]) + _IN_ORDER


class EpochMetric(Metric):
    """The result of any function of all the predictions and targets, such as one of scikit-learn's.

    It takes ``(y_pred, y)`` with a row for each sample, and keeps them all, so its memory grows with the data
    set. A column of shape (N, 1) becomes (N,). At ``compute``, every rank calls ``compute_fn(y_pred, y)`` on
    the samples of all ranks. The order of the rows does not depend on which rank held them, so the result is
    the same at any world size, unless the function is random.

    >>> metric = EpochMetric(lambda y_pred, y: (y - y_pred).abs().median().item())
    >>> metric.update(([1.0, 2.0], [2.0, 9.0]))
    >>> metric.update(([3.0], [5.0]))
    >>> metric.compute()
    2.0

    By default the rows are sorted by value. A function that depends on their order, as for a time series,
    needs ``order="dataset"``:

    >>> def right_directions(y_pred, y):
    ...     return (y_pred.diff().sign() == y.diff().sign()).double().mean().item()
    >>> metric = EpochMetric(right_directions, order="dataset")
    >>> metric.update(([1, 4, 2, 5, 3], [2, 3, 1, 5, 6]))
    >>> metric.compute()
    0.75

    Args:
        compute_fn: Gets both tensors on ``device``. A NaN in ``y`` is left for it to deal with.
        check_compute_fn: Tries the function on the first batch, and warns if it raises. A batch on an
            accelerator is not tried, since that would wait for the device.
        order: The order in which ``compute_fn`` gets the rows.

            - "value" sorts them by their values.
            - None does the same, but ``check_compute_fn`` then repeats its trial on sorted rows, and warns if
              the result differs by more than rounding. Since one batch may agree by chance, the first
              ``compute`` also tries up to 1,024 rows. These calls leave the global random generators as they
              were, but advance any that the function owns.
            - "dataset" keeps the data set's order. On one rank any loader will do. On several it needs
              `eval_loader`, and an update for each batch before the next is loaded, or else ``compute``
              raises. A step may drop samples of its batch, or give several rows for each in one update. All
              rows of an update count as part of the latest batch, so do not join batches before an update.
    """

    inputs = _AnyPairs()
    _unfit_for = ("Weighted",)

    def __init__(
        self,
        compute_fn: Callable[[torch.Tensor, torch.Tensor], Any],
        output_transform: Callable[..., Any] = identity,
        check_compute_fn: bool = True,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        order: str | None = None,
        group: GroupLike = None,
    ) -> None:
        check_callable("compute_fn", compute_fn)
        check_choice("order", order, (None, "value", "dataset"))
        self.compute_fn, self._check_compute_fn = compute_fn, check_compute_fn
        self._keeps_order = order == "dataset"
        self.terms_are_per_sample = not self._keeps_order
        self._doubts_order = check_compute_fn and order is None
        # Left out, it gives the state that "value" gives. A subclass may have an "order" of its own.
        if self._metric_identity.arguments.get("order", "None") == "None":
            self._metric_identity.arguments["order"] = repr(order or "value")
        if self._keeps_order:
            self.inputs = _PlacedPairs()
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def reset(self) -> None:
        super().reset()
        self._wants_trial = self._check_compute_fn

    def update(self, output: Any) -> None:
        if not (self._keeps_order or self._wants_trial):
            super().update(output)
            return
        if (output := own_samples(output, self._group, self.inputs._has_rows)) is NOTHING:
            return
        if self._keeps_order:
            y_pred, y = unpack_pair(output)
            places, following = self._places.of_next(len(y), self._group)
            super().update(output := (y_pred, y, places))
            self._places = following
        else:
            super().update(output)
        if self._wants_trial:
            y_pred, y, *_ = map(_squeezed, self.inputs.unpack(output))
            self._wants_trial = len(y) == 0
            if len(y) and y_pred.is_cpu and y.is_cpu:
                trial = Trial(self.compute_fn, self._device)
                self._doubts_order = trial.on_first_batch(y_pred, y, self._doubts_order)

    def terms(self, batch: Batch) -> Terms:
        samples = Samples(*batch.tensors, ordered=not self._keeps_order)
        return {"samples": samples, "nan": NaNs(rows_with_nan(batch.tensors[0]))}

    def formula(self, total: Totals) -> Any:
        columns = total.samples
        if self._keeps_order:
            order = data_set_order(columns[-1], self._group, 'EpochMetric(order="dataset")')
            columns = [column[order] for column in columns[:-1]]
        elif self._doubts_order and len(columns) == 2:
            self._doubts_order = False
            Trial(self.compute_fn, self._device).on_sorted_rows(*columns)
        return self.compute_fn(*(column.to(self._device) for column in columns))

    def _start_from(self, state: State) -> None:
        if self._keeps_order and state.layout is not None and not state.layout.endswith(_IN_ORDER):
            raise ValueError('The saved EpochMetric did not keep the order that order="dataset" needs')
        super()._start_from(state)
        self._places = Places()


def _squeezed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor
