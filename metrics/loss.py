"""The mean of a loss function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..distributed.arguments import check_callable
from ..distributed.discovery import GroupLike
from .adapter import identity
from .exact import divide, product_parts, sum_each_sample
from .inputs import Batch, Inputs
from .metric import Device, Metric, Terms, Totals
from .statistics import Count, Invalid, NaNs, Sum
from .tensors import as_batch, as_tensor, describe


@dataclass(frozen=True)
class _Losses(Inputs):
    """Calls the loss function. Gives a batch's mean and its weight, or its losses, weight and a marker."""

    loss_fn: Callable[..., Any]
    batch_size: Callable[..., Any]
    stacks_lists: bool

    def __hash__(self) -> int:
        return id(self.loss_fn)

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        if isinstance(output, Mapping) and {"y_pred", "y"} <= output.keys():
            output = output["y_pred"], output["y"], output.get("criterion_kwargs", {})
        if not isinstance(output, tuple | list) or len(output) not in (2, 3):
            raise ValueError(f"Expected (y_pred, y) or (y_pred, y, kwargs), got {describe(output)}")
        y_pred, y, kwargs = (*output, {})[:3]
        if self.stacks_lists and isinstance(y_pred, list) and isinstance(y, list):
            y_pred, y = as_batch(y_pred, "y_pred"), as_batch(y, "y")
        if isinstance(y, torch.Tensor) and y.shape[:1] == (0,):
            return (y,)

        with torch.no_grad():
            loss = as_tensor(self.loss_fn(y_pred, y, **kwargs), "The result of loss_fn")
        is_mean = loss.ndim == 0
        weight = self._weight(
            self.batch_size(y) if is_mean or self.batch_size is not len else loss.numel(), loss
        )
        return (weight, loss[None]) if is_mean else (weight, loss, loss.new_empty(0))

    def _weight(self, count: Any, loss: torch.Tensor) -> torch.Tensor:
        if isinstance(count, int):
            return loss.new_full((1,), count, dtype=torch.int64)
        weight = as_tensor(count, "The result of batch_size")
        if weight.numel() != 1:
            raise ValueError(f"batch_size must give one number, got {describe(weight)}")
        return weight.reshape(1).to(loss.device, non_blocking=weight.is_cpu)


class Loss(Metric):
    """The mean loss: sum(loss) / sum(batch_size(y)).

    ``loss_fn`` may give a loss for each sample (``reduction="none"``), and the result is then the same
    at any batch size. A batch's mean has been rounded already, so that gives the same result only
    over the same batches, which `eval_loader` deals at any world size.

    Where some targets do not count, as with ``ignore_index``, let ``batch_size`` give how many do:

    >>> from functools import partial
    >>> loss_fn = partial(torch.nn.functional.nll_loss, ignore_index=-1, reduction="none")
    >>> loss = Loss(loss_fn, batch_size=lambda y: (y != -1).sum())
    >>> loss.update((torch.tensor([[-1.0, -9.0], [-9.0, -2.0], [-9.0, -9.0]]), torch.tensor([0, 1, -1])))
    >>> loss.compute(), loss.num_samples
    (1.5, 2)

    Args:
        loss_fn: Called as ``loss_fn(y_pred, y, **kwargs)``, for outputs ``(y_pred, y[, kwargs])``.
        batch_size: The weight of a batch, from its ``y``. Left as it is, per-sample losses are
            divided by their number of elements, as ``reduction="mean"`` would.
    """

    required_output_keys = ("y_pred", "y", "criterion_kwargs")

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        output_transform: Callable[..., Any] = identity,
        batch_size: Callable[..., Any] = len,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        check_callable("loss_fn", loss_fn)
        check_callable("batch_size", batch_size)
        self.inputs = _Losses(loss_fn, batch_size, not skip_unrolling)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: Batch) -> Terms:
        weight, loss, *is_per_sample = (tensor.double() for tensor in batch.tensors)
        if is_per_sample:
            loss = sum_each_sample(loss)
            total = Sum(loss)
        else:
            # The mean of a batch in which nothing counted is NaN, and means nothing.
            loss = torch.where(weight == 0, 0.0, loss)
            total = Sum(*product_parts(loss, weight))
        return {
            "loss": total,
            "weight": Sum(weight),
            "count": Count(weight.ceil().long()),
            "nan": NaNs(loss.isnan(), "losses of NaN"),
            "negative": Invalid(~(weight >= 0), "a batch_size that is not 0 or more", weight),
        }

    def formula(self, total: Totals) -> Any:
        return divide(total.loss, total.weight)

    def _from_mapping(self, output: Mapping[str, Any]) -> Any:
        return super()._from_mapping({"criterion_kwargs": {}, **output})
