"""How often each class is predicted."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch

from ...common.arguments import identity
from ...distributed.discovery import GroupLike
from ..classification.accuracy import OfLabels
from ..classification.inputs import Labels
from ..classification.labels import LabelBatch
from ..core.metric import Device, Terms, Totals
from ..statistics import Count, Histogram


class SelectionRate(OfLabels):
    """Each class's share of the predictions, as a float64 tensor.

    It takes the inputs of `Accuracy`, but only the shape of ``y`` matters. Binary predictions give the shares
    of 0 and of 1.

    >>> metric = SelectionRate()
    >>> metric.update(([1, 0, 1, 1], [0, 0, 0, 0]))
    >>> metric.compute().tolist()
    [0.25, 0.75]

    Args:
        is_multilabel: Both sides have the shape (N, labels, ...), and the result is each label's share of
            ones.
    """

    _takes_common_terms = False

    def __init__(
        self,
        output_transform: Callable[..., Any] = identity,
        is_multilabel: bool = False,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        *,
        group: GroupLike = None,
    ) -> None:
        self.inputs = Labels(is_multilabel)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: LabelBatch) -> Terms:
        common = {name: each for name, each in batch.common_terms.items() if name != "bad_target"}
        if batch.kind == "multiclass":
            # Scores with NaN have no best class, and their index may lie outside the table.
            return common | {"selected": Histogram._of(batch.predicted, batch.classes, ~batch.nan)}
        return common | {"ones" if batch.kind == "binary" else "selected": Count(batch.predicted == 1)}

    def formula(self, total: Totals) -> Any:
        selected = (
            [total.count - total.ones, total.ones] if "ones" in vars(total) else total.selected.tolist()
        )
        shares = [float(Fraction(count) / total.count) for count in selected]
        return torch.tensor(shares, dtype=torch.float64, device="cpu")
