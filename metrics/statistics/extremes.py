"""Extremes: a maximum or a minimum."""

from collections.abc import Sequence
from typing import Any

import torch

from .base import Gathered


class _Extreme(Gathered):
    def __init__(self, terms: torch.Tensor) -> None:
        self._terms = terms

    def add_to(self, state: torch.Tensor | None) -> torch.Tensor:
        return self.merge([*([] if state is None else [state[None]]), self._terms.double()])[0]

    @staticmethod
    def export(state: torch.Tensor) -> torch.Tensor:
        return state[None].to("cpu", copy=True)

    @staticmethod
    def value(merged: torch.Tensor) -> Any:
        # Which of 0.0 and -0.0 wins depends on their order. Adding 0.0 turns both into 0.0.
        return (merged[0] + 0.0).tolist()


class Max(_Extreme):
    """Keeps the largest term of any sample. If any term is NaN, so is the maximum.

    The formula gets a float, or nested lists of floats if each sample has several terms.

    Args:
        terms: Numbers, with a row for each sample.
    """

    @staticmethod
    def merge(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts)).amax(0, keepdim=True)


class Min(_Extreme):
    """Keeps the smallest term of any sample. If any term is NaN, so is the minimum.

    The formula gets a float, or nested lists of floats if each sample has several terms.

    Args:
        terms: Numbers, with a row for each sample.
    """

    @staticmethod
    def merge(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts)).amin(0, keepdim=True)
