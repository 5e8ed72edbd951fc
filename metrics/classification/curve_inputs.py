"""The inputs of curves: scores, and whether each belongs to a positive."""

import operator
from dataclasses import dataclass
from functools import cached_property

import torch

from ..core.inputs import Batch, Inputs, shapes_of
from ..core.tensors import may_hold_nan, rows_with_nan
from ..statistics import Count, Invalid, NaNs, Statistic, Suspect
from ..statistics.flags import NOWHERE
from ..statistics.masks import any_in_rows, mask_of
from .scores import comparable


class ScoreBatch(Batch):
    """Scores and targets with a column for each class. A binary problem has one."""

    @cached_property
    def scores(self) -> torch.Tensor:
        """In a float dtype that holds them exactly. NaN, which spoils the result anyway, is 0 here."""
        y_pred = self.tensors[0]
        fits_float32 = y_pred.is_floating_point() and y_pred.dtype != torch.float64
        scores = y_pred.float() if fits_float32 else y_pred.double()
        return scores if self._nan is NOWHERE else scores.nan_to_num(0.0, torch.inf, -torch.inf)

    @cached_property
    def is_positive(self) -> torch.Tensor:
        y_pred, y = self.tensors
        if y.shape == y_pred.shape:
            return mask_of(lambda y: y == 1, y)
        return mask_of(operator.eq, y, torch.arange(y_pred.shape[1], device=y.device))

    @cached_property
    def common_terms(self) -> dict[str, Statistic]:
        y_pred, y = self.tensors
        terms: dict[str, Statistic] = {"count": Count(len(y)), "nan": NaNs(self._nan, "predictions of NaN")}
        if y_pred.dtype == torch.int64:
            what = "integer scores that float64 rounds (subtract a common offset first)"
            terms["rounded"] = Suspect(self.scores.long() != y_pred, what)
        if y.shape != y_pred.shape:
            bad = ~any_in_rows(self.is_positive)[:, None]
            return terms | {"bad_target": Invalid(bad, f"targets outside 0 to {y_pred.shape[1] - 1}", y)}
        zero, minus_one = mask_of(lambda y: y == 0, y), mask_of(lambda y: y == -1, y)
        bad = mask_of(
            lambda one, zero, minus_one: ~(one | zero | minus_one), self.is_positive, zero, minus_one
        )
        return terms | {
            "bad_target": Invalid(bad, "targets other than 0 and 1", y),
            "zeros": Count(zero.flatten()),
            "minus_ones": Count(minus_one.flatten()),
        }

    @cached_property
    def _nan(self) -> torch.Tensor:
        return rows_with_nan(self.tensors[0]) if may_hold_nan(self.tensors[0]) else NOWHERE


@dataclass(frozen=True)
class Scores(Inputs):
    """Scores and targets of shape (N,) or (N, 1). Targets are 0 and 1, or else -1 and 1.

    With ``takes_columns``, also scores (N, C) with such targets (N, C), or with labels (N,).
    """

    takes_columns: bool

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        columns = y_pred.shape[1] if y_pred.ndim == 2 and self.takes_columns else 1
        shapes = [(len(y),), (len(y), 1), (len(y), columns)]
        if not columns or y_pred.shape not in shapes or y.shape not in shapes:
            others = ", or y_pred must be (N, classes) with y (N, classes) or (N,)" * self.takes_columns
            raise ValueError(f"y_pred and y must have the shape (N,){others}, got {shapes_of(y_pred, y)}")
        if columns == 1:
            return "binary labels"
        return f"{columns} {'labels' if y.shape == y_pred.shape else 'classes'}"

    def read(self, *tensors: torch.Tensor) -> ScoreBatch:
        y_pred, y = (comparable(tensor).reshape(len(tensor), -1) for tensor in tensors)
        # A narrow dtype would take -1 for 255, or one large label for its neighbour.
        return ScoreBatch(y_pred, y.double() if y.is_floating_point() else y.long())
