"""A metric of torchmetrics, as one of ours."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...common.arguments import identity
from ...distributed.data.repeats import current_repeats
from ...distributed.discovery import GroupLike, channel_of
from ..core.metric import Device, Metric, Totals
from ..core.own_samples import NOTHING, own_samples
from ..statistics.keys import key_of
from .errors import UnmergeableError, refusal
from .kept import KeptBatches, aged
from .private_copy import check_usable
from .result import result_from
from .shares import KEPT, Shares
from .worker import Worker

_VERSION = 1


def from_torchmetrics(
    metric: Any,
    output_transform: Callable[..., Any] = identity,
    device: Device = "cpu",
    *,
    metrics_result_mode: str = "both",
    group: GroupLike = None,
) -> Metric:
    """A metric of torchmetrics on any backend, with the same bits at any world size over the same batches.

    >>> from torchmetrics.retrieval import RetrievalMRR
    >>> metric = from_torchmetrics(RetrievalMRR())
    >>> metric.update({"y_pred": [0.9, 0.2, 0.7, 0.4], "y": [1, 0, 0, 1], "indexes": [0, 0, 1, 1]})
    >>> metric.compute()
    tensor(0.7500)

    A tuple holds the arguments of the metric's ``update``, and may end in a dict of keyword arguments. A
    dict holds them by name, where "y_pred" and "y" stand for the first two, and other keys are left out.
    ``num_samples`` adds up the lengths of the first argument.

    A result that depends on the order of the batches needs `eval_loader` on several ranks, or else gets a
    warning. Float sums of more than 65,536 elements are added in float64, and so are equal only up to
    rounding. ``InceptionScore`` and ``KernelInceptionDistance`` shuffle as after ``torch.manual_seed(0)``.

    Args:
        metric: A ``Metric`` or a ``MetricCollection``. It is copied and stays as it is, but networks inside
            it are shared. Inputs are moved to its device. Its own options for syncing have no effect.
        device: Where tensor results are put.

    Raises:
        TypeError: If its states cannot be merged. Where only a batch shows that, ``compute`` raises it on
            all ranks. To find out, batches 1, 8, 64 and so on go through its ``update`` up to five times.
            For a class of your own that has no network, all other batches go through it twice.
    """
    return FromTorchmetrics(metric, output_transform, device, metrics_result_mode, group)


class FromTorchmetrics(Metric):
    """Each batch meets blank states, so what it adds does not depend on the rank that has it."""

    _feed: Any
    _reads_columns = True
    _reads_tables = True
    _takes_any_arguments = True

    def __init__(
        self,
        metric: Any,
        output_transform: Callable[..., Any],
        device: Device,
        metrics_result_mode: str,
        group: GroupLike,
    ) -> None:
        try:
            check_usable(metric, has_group=group is not None)
            self._worker = Worker(metric)
            self._worker.check_reset()
        except UnmergeableError as error:
            raise refusal(type(metric).__name__, error) from None
        signature = self._worker.signature
        self.required_output_keys = signature.required
        self._metric_identity.arguments = self._worker.configuration | {"state version": str(_VERSION)}
        super().__init__(
            output_transform, device, not signature.takes_tensors, metrics_result_mode, group=group
        )

    def update(self, output: Any) -> None:
        worker, state = self._worker, self._rank_state
        call = worker.signature.call_for(output)
        given = values = call.values
        if current_repeats().is_here or not _are_tensors_on(worker.device, values):
            if (values := own_samples(given, self._group, _has_rows)) is NOTHING:
                return
            call = call.with_values([worker.signature.plain(value, worker.device) for value in values])
        # A user's class may count an image that has no boxes.
        if not ((count := call.count_samples()) or worker.has_users_class):
            return
        if (shares := self._feed) is None:
            shares = self._feed = Shares(worker, state, channel_of(self._group).rank)
        shares.add(call, count)
        if count and values is given:
            state.note_first(values, self._group)
        state.expect_from(shares, "batches")

    def formula(self, total: Totals) -> Any:
        try:
            return result_from(vars(total), self._worker)
        except UnmergeableError as error:
            raise refusal(self._worker.name, error) from None

    def __setstate__(self, d: dict[str, Any]) -> None:
        super().__setstate__(d)
        # A copy may be used by another thread.
        self._worker = copy.copy(self._worker)

    def _has_terms(self) -> bool:
        return True

    def _name_in_reports(self) -> str:
        return self._worker.name

    def _from_mapping(self, output: Mapping[str, Any]) -> Any:
        return output

    def _start_from(self, state: Any) -> None:
        super()._start_from(state)
        self._feed = None

    def _load_content(self, state_dict: Mapping[str, Any]) -> None:
        super()._load_content(state_dict)
        restored, key = self._rank_state.restored, key_of(KEPT, KeptBatches)
        if restored and key in restored.gathered:
            restored.gathered[key] = aged(restored.gathered[key])


def _are_tensors_on(device: torch.device, values: Sequence[Any]) -> bool:
    return all(type(value) is torch.Tensor and value.device == device for value in values)


def _has_rows(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 0
