"""The softmax in float64. The last bits of torch's own depend on the shape of the batch.

With weights = exp(logits - largest), p is weights / total, and log p is logits - largest - log(total).
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch

from ..kernels.loading import kernels_serve
from ..kernels.rows import Term
from ..kernels.softmax import sum_over_softmax
from ..row_sums import in_pieces, sum_each_sample, sum_terms
from .scores import comparable


class Softmax:
    """Of one or two sides of logits (N, classes, ...), with a row for each position.

    It works on a few rows at a time: a language model's whole batch would not fit in memory as float64.
    """

    def __init__(self, *sides: torch.Tensor) -> None:
        self.logits = [*map(_in_rows, sides)]

    @cached_property
    def largest(self) -> torch.Tensor:
        """By side and row. Where it is not finite, there is no distribution."""
        return torch.stack([side.amax(1).double() for side in self.logits])

    def totals(self) -> torch.Tensor:
        """Of the first side."""
        if kernels_serve(*self.logits):
            return self._by_kernels(None)[0]
        return self.over_rows(lambda weights, totals, *_: totals[0])

    def sum_of(self, term: Term, probabilities: torch.Tensor | None = None) -> torch.Tensor:
        """Over each row. `sum_over_softmax` tells what the term gets, and what is written."""
        if kernels_serve(*self.logits):
            return self._by_kernels(term, probabilities)[1]
        return self.over_rows(partial(_sum_of, term), *([] if probabilities is None else [probabilities]))

    def over_rows(self, function: Callable[..., torch.Tensor], *others: torch.Tensor) -> torch.Tensor:
        """It gets the weights, totals, largest and logits of some rows, by side, and those of the others."""
        sides = len(self.logits)

        def of_piece(largest: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
            largest, logits = largest.T, tensors[:sides]
            # The sides share their operations.
            weights = largest.new_empty(sides, *logits[0].shape)
            for copy, side in zip(weights, logits, strict=True):
                copy.copy_(side)
            totals = sum_each_sample(weights.sub_(largest[..., None]).exp_().flatten(0, 1)).view(sides, -1)
            return function(weights, totals, largest, logits, *tensors[sides:])

        tensors = [self.largest.T, *self.logits, *others]
        return in_pieces(of_piece, tensors, self.logits[0].shape[1], copies=sides)

    def _by_kernels(self, term: Term | None, *probabilities: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        largest, totals, sums = sum_over_softmax(term, self.logits, *probabilities)
        self.largest = torch.from_numpy(largest)
        return torch.from_numpy(totals[0]), torch.from_numpy(sums)


def _in_rows(logits: torch.Tensor) -> torch.Tensor:
    logits = comparable(logits)
    return logits if logits.ndim == 2 else logits.movedim(1, -1).reshape(-1, logits.shape[1])


def _sum_of(
    term: Term,
    weights: torch.Tensor,
    totals: torch.Tensor,
    largest: torch.Tensor,
    logits: Sequence[torch.Tensor],
    probabilities: torch.Tensor | None = None,
) -> torch.Tensor:
    if probabilities is not None:
        torch.div(weights[0], totals[0, :, None], out=probabilities)
    by_side = zip(logits, largest, totals.log(), strict=True)
    return sum_terms(term, weights[0], totals[0], *(each for side in by_side for each in side))
