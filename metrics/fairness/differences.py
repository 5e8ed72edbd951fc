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
    """The largest result of a subgroup minus the smallest. For a result by class, the widest such gap.

    Takes the inputs and arguments of `SubgroupMetric`. A subgroup without a result is left out, with a
    warning, since the gap may then be too small. Fewer than two raise ``NotComputableError``. If the
    result of any subgroup is NaN, so is the gap.

    >>> from instep.metrics import MeanAbsoluteError
    >>> metric = SubgroupDifference(MeanAbsoluteError(), groups=[0, 1, 2])
    >>> metric.update(([1.0, 1.0, 1.0], [2.0, 1.5, 4.0], [0, 1, 2]))
    >>> metric.compute()
    2.5

    `Bootstrap` gives it an interval. A gap is never negative, so that cannot show that subgroups are
    alike. The interval of a signed difference can: ``Bootstrap(by_subgroup[0] - by_subgroup[1])``, of a
    `SubgroupMetric`. Where subgroups are alike, most resamples have a wider gap, and Bootstrap warns.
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
    """The `SubgroupDifference` of `Accuracy`.

    >>> metric = SubgroupAccuracyDifference(groups=[0, 1])
    >>> metric.update(([1, 0, 1, 1], [1, 0, 0, 1], [0, 0, 1, 1]))
    >>> metric.compute()
    0.5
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
    """The `SubgroupDifference` of `SelectionRate`: how much more often one subgroup is given some class.

    >>> metric = DemographicParityDifference(groups=["a", "b"])
    >>> metric.update(([1, 1, 1, 0], [1, 0, 0, 1], ["a", "a", "b", "b"]))
    >>> metric.compute()
    0.5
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
