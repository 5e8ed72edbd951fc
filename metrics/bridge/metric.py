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
    """Turns a ``Metric`` or ``MetricCollection`` of torchmetrics into a metric of instep.

    It then runs on every backend, with uneven and empty ranks, and gives the same bits at any world size
    over the same batches. The result is that of the plain metric on one process, up to rounding.
    torchmetrics' own synchronisation never runs.

    >>> from torchmetrics.retrieval import RetrievalMRR
    >>> metric = from_torchmetrics(RetrievalMRR())
    >>> metric.update({"y_pred": [0.9, 0.2, 0.7, 0.4], "y": [1, 0, 0, 1], "indexes": [0, 0, 1, 1]})
    >>> metric.compute()
    tensor(0.7500)

    An output becomes the arguments of the torchmetrics ``update`` like this:

    - A tuple, such as ``(preds, target, indexes)``, gives the arguments in order. It may end in a dict of
      keyword arguments, as in ``(images, {"real": True})``.
    - A dict gives the arguments by name. "y_pred" and "y" stand for the first two, and keys for which
      ``update`` has no argument are left out.
    - Any other value is the only argument.

    An empty batch is skipped, unless the metric has a class of your own, which may count an image without
    boxes. ``num_samples`` adds up the lengths of the first argument.

    The returned metric saves its state, merges and copies as others do, and works in a `MetricGroup`, in
    arithmetic and in `BySlice`. `Weighted` and `Bootstrap` refuse it, since it has no terms for each sample.
    Ranks and saved states must agree on its classes and settings. The reference page "Rules for all metrics"
    says how each kind of state is merged. `Metric` describes the arguments that are not listed here.

    Args:
        metric: It is copied and stays as it is, but networks inside it are shared. Inputs are moved to its
            device, so to work on a GPU, move it there before you wrap it.

    Raises:
        TypeError: If its states cannot be merged. The message names the class, the reason and the fix. If
            only a batch can show the problem, ``compute`` raises this on all ranks.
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
