"""The mean of a loss function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch.nn.functional import pad

from ...common.arguments import check_callable, identity
from ...distributed.discovery import GroupLike
from ..core.errors import NoRowsError
from ..core.inputs import Batch, Inputs
from ..core.metric import Device, Metric, Terms, Totals
from ..core.modes import without_grad
from ..core.numbers import EXACT_INTEGERS, Numbers, as_float
from ..core.tensors import as_tensor, describe, unpack_pair
from ..exact import divide, sum_each_sample
from ..statistics import Count, NaNs, Sum
from .means import as_weight, times_weights, weight_terms


@dataclass(frozen=True)
class _Losses(Inputs):
    """Calls the loss function. Gives the batch's weight, and its mean as (1,) or its losses as (N, K)."""

    loss_fn: Callable[..., Any]
    batch_size: Callable[..., Any]
    stacks_lists: bool

    def __hash__(self) -> int:
        return id(self.loss_fn)

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        loss, y = self._loss_and_targets(output)
        return (y,) if loss is None else _as_tensors(self._weight(loss, y), loss)

    def _unpack_lightly(self, output: Any) -> Numbers | tuple[torch.Tensor, ...]:
        loss, y = self._loss_and_targets(output)
        if loss is None:
            return (y,)
        weight = self._weight(loss, y)
        if type(weight) is int and abs(weight) <= EXACT_INTEGERS and (mean := as_float(loss)) is not None:
            return Numbers((weight, mean))
        return _as_tensors(weight, loss)

    def _weight(self, loss: torch.Tensor, y: Any) -> Any:
        if self.batch_size is not len:
            return self.batch_size(y)
        # A tensor's len is written in Python.
        return loss.numel() if loss.ndim else y.shape[0] if type(y) is torch.Tensor and y.ndim else len(y)

    def _unpack_rows(self, output: Any) -> tuple[torch.Tensor, ...]:
        """With a weight for each row of losses."""
        loss, y = self._loss_and_targets(output)
        if loss is None:
            return (y,)
        if loss.ndim == 0:
            raise NoRowsError('its loss_fn gives the mean of a batch. Give that reduction="none"')
        losses = loss[..., None].flatten(1)
        if self.batch_size is len:
            return losses.new_full((len(losses),), losses.shape[1], dtype=torch.int64), losses
        if isinstance(y, torch.Tensor) and len(y) == len(losses):
            return torch.cat([as_weight(self.batch_size(row), loss.device) for row in y.split(1)]), losses
        if not isinstance(y, torch.Tensor):
            raise NoRowsError("its batch_size can be asked about one sample only if y is a tensor")
        # These rows are no samples. The wrapper sees that too, and asks again for each sample.
        return pad(as_weight(self.batch_size(y), loss.device), (0, len(losses) - 1)), losses

    def _loss_and_targets(self, output: Any) -> tuple[torch.Tensor | None, Any]:
        y_pred, y, kwargs = (
            (*output, {}) if type(output) is tuple and len(output) == 2 else _arguments(output)
        )
        if (
            self.stacks_lists
            and type(y_pred) is not torch.Tensor
            and _are_samples(y_pred)
            and _are_samples(y)
        ):
            y_pred, y = unpack_pair((y_pred, y))
        # Not every loss function takes an empty batch.
        if isinstance(y, torch.Tensor) and y.ndim and not y.shape[0]:
            return None, y
        return as_tensor(without_grad(self.loss_fn, y_pred, y, **kwargs), "The result of loss_fn"), y

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        """A mean of some rows is no part of the batch's mean, and ``kwargs`` may be about all of them."""
        return False


def _as_tensors(weight: Any, loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return as_weight(weight, loss.device), loss[..., None].flatten(1) if loss.ndim else loss[None]


def _arguments(output: Any) -> Sequence[Any]:
    if isinstance(output, Mapping) and {"y_pred", "y"} <= output.keys():
        output = output["y_pred"], output["y"], output.get("criterion_kwargs", {})
    if not isinstance(output, tuple | list) or len(output) not in (2, 3):
        raise ValueError(f"Expected (y_pred, y) or (y_pred, y, kwargs), got {describe(output)}")
    if len(output) == 3 and not isinstance(output[2], Mapping):
        raise TypeError(
            f"After y_pred and y may come a dict of arguments for loss_fn, got {describe(output[2])}"
        )
    return (*output, {})[:3]


def _are_samples(value: Any) -> bool:
    """Whether it is a list that stacks into a batch. Anything else is for loss_fn to make sense of."""
    return (
        isinstance(value, list | tuple)
        and all(isinstance(item, torch.Tensor | Number) for item in value)
        and len({getattr(item, "shape", ()) for item in value}) <= 1
    )


class Loss(Metric):
    """The mean of a loss function over all samples, as a float.

    It takes ``(y_pred, y)``, ``(y_pred, y, kwargs)``, or a dict with the keys "y_pred", "y" and optionally
    "criterion_kwargs".

    ``loss_fn`` may return the batch's mean, as in ignite, or a loss for each sample (``reduction="none"``).
    Either gives the same bits over the same batches, which `eval_loader` gives at any world size. Another
    batch size changes how a mean is rounded. Per-sample losses are added exactly, but the losses themselves
    may change in the last bit: the rounding of torch's ``sigmoid`` and ``pow``, and so of a focal loss,
    depends on a sample's place in the batch. `Weighted` and `Bootstrap` need per-sample losses.

    Where some targets do not count, as with ``ignore_index``, let ``batch_size`` say how many do:

    >>> from functools import partial
    >>> loss_fn = partial(torch.nn.functional.nll_loss, ignore_index=-1, reduction="none")
    >>> loss = Loss(loss_fn, batch_size=lambda y: (y != -1).sum())
    >>> loss.update((torch.tensor([[-1.0, -9.0], [-9.0, -2.0], [-9.0, -9.0]]), torch.tensor([0, 1, -1])))
    >>> loss.compute(), loss.num_samples
    (1.5, 2)

    Args:
        loss_fn: Is called as ``loss_fn(y_pred, y, **kwargs)``, without gradients.
        batch_size: A function of a batch's ``y`` that gives the weight of the batch. By default a mean is
            weighted by ``len(y)``, and per-sample losses are divided by their number of elements, as
            ``reduction="mean"`` would do.
        skip_unrolling: Lists of tensors go to ``loss_fn`` as they are, and are not stacked into a batch.
    """

    required_output_keys = ("y_pred", "y", "criterion_kwargs")
    terms_are_per_sample = True
    _may_lack_rows = True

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
        self._has_batch_size = batch_size is not len
        self.inputs = _Losses(loss_fn, batch_size, not skip_unrolling)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: Batch) -> Terms:
        weights, losses = (tensor.double() for tensor in batch.tensors)
        terms = weight_terms(weights)
        if losses.ndim == 1:
            parts = times_weights(losses, weights)
        else:
            parts = (sum_each_sample(losses),)
            if not self._has_batch_size:
                terms["count"] = Count(len(losses))
        return {**terms, "loss": Sum(*parts), "nan": NaNs(parts[0].isnan(), "losses of NaN")}

    def formula(self, total: Totals) -> Any:
        return divide(total.loss, total.weight)

    def _from_mapping(self, output: Mapping[str, Any]) -> Any:
        return super()._from_mapping({"criterion_kwargs": {}, **output})
