"""The inputs of ranking metrics: a row for each user, with a score and a relevance for each item."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...common.arguments import check_int
from ..classification.scores import comparable
from ..core.inputs import Inputs, PairBatch, shapes_of


@dataclass(frozen=True)
class Rankings(Inputs):
    """Scores and relevances, both of shape (users, items)."""

    def check(self, *tensors: torch.Tensor) -> str:
        y_pred, y = tensors
        if y_pred.shape != y.shape or y.ndim != 2 or not y.shape[1]:
            raise ValueError(
                f"y_pred and y must both have the shape (users, items), got {shapes_of(*tensors)}"
            )
        return ""

    def read(self, *tensors: torch.Tensor) -> PairBatch:
        return PairBatch(*map(comparable, tensors))


def sorted_cutoffs(top_k: Sequence[int] | int) -> list[int]:
    cutoffs = top_k if isinstance(top_k, list | tuple | range) else [top_k]
    if not cutoffs:
        raise ValueError(f"top_k must have at least one value, got {top_k!r}")
    return sorted(check_int("top_k", k, 1) for k in cutoffs)
