"""Tries the function of an `EpochMetric` early: whether it raises, and whether it needs its rows in order."""

import math
import warnings
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from ignite.metrics.epoch_metric import EpochMetricWarning

from ...common.generators import forked_generators, generator_states
from ...common.nested import leaves
from ..statistics import Samples

_MOST_ROWS = 1024
_FLOAT32_SUMS = 3e-4


class Trial(NamedTuple):
    """Each trial warns of what it finds."""

    compute_fn: Callable[[torch.Tensor, torch.Tensor], Any]
    device: torch.device

    def on_first_batch(self, y_pred: torch.Tensor, y: torch.Tensor, doubts_order: bool) -> bool:
        """Returns whether the order is still in doubt. One batch may give the same result by chance."""
        columns, generators = (y_pred.detach(), y.detach()), generator_states() if doubts_order else {}
        try:
            result = self._call(columns)
        except Exception as error:
            warnings.warn(f"compute_fn failed on the first batch: {error}", EpochMetricWarning, 3)
            return False
        if not doubts_order:
            return False
        in_order = Samples.value({"columns": list(columns), "ordered": True})
        return all(map(torch.equal, columns, in_order)) or self._gives(result, in_order, generators)

    def on_sorted_rows(self, y_pred: torch.Tensor, y: torch.Tensor) -> None:
        """The last word, on rows from all over the data, against the same rows shuffled."""
        rows = np.arange(0, len(y), math.ceil(len(y) / _MOST_ROWS))
        shuffled, generators = np.random.RandomState(0).permutation(rows), generator_states()
        try:
            with forked_generators(generators):
                result = self._call((y_pred[shuffled], y[shuffled]))
        except Exception:
            # It need not work on a part of the rows.
            return
        self._gives(result, (y_pred[rows], y[rows]), generators)

    def _call(self, columns: tuple[torch.Tensor, ...]) -> Any:
        return self.compute_fn(*(column.to(self.device, copy=True) for column in columns))

    def _gives(self, result: Any, in_order: tuple[torch.Tensor, ...], generators: Mapping[str, Any]) -> bool:
        """Warns unless the sorted rows give that result too."""

        def on_rows_in_order() -> Any:
            try:
                with forked_generators(generators):
                    return self._call(in_order)
            except Exception as error:
                return repr(error)

        if _alike(result, other := on_rows_in_order(), in_order):
            return True
        # A function with a generator of its own differs even from itself.
        if _alike(other, on_rows_in_order(), in_order):
            warnings.warn(
                "compute_fn gives another result when its rows are sorted by value, which is how EpochMetric "
                'hands them over. Pass order="dataset" to keep their order, or order="value" if sorted '
                "rows are what it needs.",
                EpochMetricWarning,
                4,
            )
        return False


def _alike(first: Any, second: Any, columns: tuple[torch.Tensor, ...]) -> bool:
    """But for the rounding of a sum in another order, in the inputs' precision or in float32."""
    dtypes = [torch.float32, *(column.dtype for column in columns if column.is_floating_point())]
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
    largest = max(column.double().nan_to_num(0, 0, 0).abs().max().item() for column in columns)
    # torch sums narrower floats in float32, and rounds once.
    relative = max(_FLOAT32_SUMS, 2 * epsilon)
    absolute = min(relative, 64 * epsilon * largest)

    def is_close(a: Any, b: Any) -> bool:
        a, b = (each.tolist() if isinstance(each, torch.Tensor) else each for each in (a, b))
        a, b = (float(each) if isinstance(each, Fraction) else each for each in (a, b))
        if isinstance(a, str) or isinstance(b, str):
            return isinstance(a, str) and isinstance(b, str) and a == b
        # Objects such as figures cannot be compared.
        a, b = np.asarray(a), np.asarray(b)
        if not {a.dtype.kind, b.dtype.kind} <= set("biufc"):
            return True
        return a.shape == b.shape and np.allclose(a, b, relative, absolute, equal_nan=True)

    firsts, seconds = dict(leaves(first)), dict(leaves(second))
    return firsts.keys() == seconds.keys() and all(is_close(firsts[keys], seconds[keys]) for keys in firsts)
