"""The widest gap between the results of subgroups."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from ignite.exceptions import NotComputableError

from ...common.arguments import identity
from ...common.nested import map_tensors
from ...distributed.discovery import GroupLike
from ..classification.accuracy import Accuracy
from ..core.metric import Device
from ..core.partial_results import warn_of_result
from ..core.tensors import describe
from .by_subgroup import OfSubgroups
from .selection_rate import SelectionRate


class SubgroupDifference(OfSubgroups):
    """The gap between subgroups: a metric's largest result minus its smallest, as a float.

    For a metric with a result for each class, it is the widest such gap. The inputs and the arguments are
    those of `SubgroupMetric`.

    >>> from instep.metrics import MeanAbsoluteError
    >>> metric = SubgroupDifference(MeanAbsoluteError(), groups=[0, 1, 2])
    >>> metric.update(([1.0, 1.0, 1.0], [2.0, 1.5, 4.0], [0, 1, 2]))
    >>> metric.compute()
    2.5

    A subgroup without a result is left out, with a warning, since the gap may then be too small. With fewer
    than two subgroups left, ``compute`` raises ``NotComputableError``. If the result of any subgroup is NaN,
    so is the gap.

    A gap is never negative, so its `Bootstrap` interval cannot show that subgroups are alike. If they are,
    most resamples have a wider gap, and `Bootstrap` warns. Take the interval of a signed difference instead:
    ``Bootstrap(by_subgroup["a"] - by_subgroup["b"])``, where ``by_subgroup`` is a `SubgroupMetric`.
    """

    def _combine(self) -> float:
        results = self._compute_groups()
        if len(results) < len(self._subgroups.names):
            missing = self._what_is_missing(results)
            if len(results) < 2:
                raise NotComputableError(f"{missing}. A gap needs at least two subgroups with samples.")
            warn_of_result(
                f"{missing}. Its gap is that of the others, and may be too small. List in groups only the "
                "subgroups that the data has."
            )
        elif len(results) < 2:
            raise NotComputableError(f"{type(self).__name__} needs at least two subgroups in groups")
        values = np.stack([self._as_numbers(result) for result in results.values()])
        with np.errstate(invalid="ignore"):
            return float((values.max(0) - values.min(0)).max())

    def _as_numbers(self, result: Any) -> np.ndarray:
        numbers = np.array(map_tensors(torch.Tensor.tolist, result))
        if numbers.dtype.kind not in "biuf":
            raise TypeError(
                f"{type(self).__name__} needs a number or a tensor for each subgroup, got "
                f"{describe(result)}. Pick an entry, as in metric[key], and put Bootstrap outside."
            )
        return numbers.astype(np.float64)


class SubgroupAccuracyDifference(SubgroupDifference):
    """The accuracy of the best subgroup minus that of the worst, as a float.

    It is the `SubgroupDifference` of `Accuracy`, and takes ``(y_pred, y, group_labels)``.

    >>> metric = SubgroupAccuracyDifference(groups=[0, 1])
    >>> metric.update(([1, 0, 1, 1], [1, 0, 0, 1], [0, 0, 1, 1]))
    >>> metric.compute()
    0.5

    Args:
        groups: The subgroups, as in `SubgroupMetric`.
        is_multilabel: As in `Accuracy`.
    """

    def __init__(
        self,
        groups: Iterable[Any],
        is_multilabel: bool = False,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        accuracy = Accuracy(is_multilabel=is_multilabel, group=group)
        super().__init__(accuracy, groups, output_transform, device, group=group)


class DemographicParityDifference(SubgroupDifference):
    """How much more often one subgroup is given some class than another subgroup is, as a float.

    It is the `SubgroupDifference` of `SelectionRate`, and takes ``(y_pred, y, group_labels)``.

    >>> metric = DemographicParityDifference(groups=["a", "b"])
    >>> metric.update(([1, 1, 1, 0], [1, 0, 0, 1], ["a", "a", "b", "b"]))
    >>> metric.compute()
    0.5

    Args:
        groups: The subgroups, as in `SubgroupMetric`.
        is_multilabel: As in `SelectionRate`.
    """

    def __init__(
        self,
        groups: Iterable[Any],
        is_multilabel: bool = False,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        *,
        group: GroupLike = None,
    ) -> None:
        rate = SelectionRate(is_multilabel=is_multilabel, group=group)
        super().__init__(rate, groups, output_transform, device, group=group)
