"""Errors relative to the size of the values."""

from typing import Any

import torch

from ..inputs import PairBatch
from ..metric import Metric, Terms, Totals
from ..statistics import Sum, Suspect
from .inputs import Scalars


class FractionalBias(Metric):
    """mean(2 (y - y_pred) / (y + y_pred))

    A pair of zeros adds 0. Any other pair whose sum is 0 makes the result infinite, with a warning.

    >>> metric = FractionalBias()
    >>> metric.update(([1.0, 3.0], [3.0, 3.0]))
    >>> metric.compute()
    0.5
    """

    inputs = Scalars()

    def terms(self, batch: PairBatch) -> Terms:
        both, is_right = batch.y + batch.y_pred, batch.error == 0
        return {
            "bias": Sum(torch.where(is_right, 0.0, 2 * batch.error / both)),
            "poles": Suspect((both == 0) & ~is_right, "pairs with y = -y_pred, whose bias is infinite"),
        }

    def formula(self, total: Totals) -> Any:
        return total.bias / total.count
