"""The softmax in float64. The last bits of torch's own depend on the shape of the batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..classification.scores import comparable
from ..kernels import rows as kernels
from ..kernels.loading import kernels_serve
from ..kernels.terms import difference
from ..row_sums import in_pieces, sum_each_sample


class Rows(NamedTuple):
    """Logits with a row for each sample, in their own dtype, and each row's largest in float64."""

    logits: torch.Tensor
    largest: torch.Tensor


class Softmax(NamedTuple):
    """Of some rows of each side. p is weights / totals, and log p is logits - largest - log(totals)."""

    weights: torch.Tensor
    totals: torch.Tensor
    sides: Sequence[Rows]


def rows_of(logits: torch.Tensor) -> Rows:
    """From (N, classes, ...)."""
    matrix = comparable(logits).movedim(1, -1).reshape(-1, logits.shape[1])
    return Rows(matrix, matrix.amax(1).double())


def over_rows(
    function: Callable[..., torch.Tensor], sides: Sequence[Rows], *others: torch.Tensor
) -> torch.Tensor:
    """Calls it with a `Softmax` of a few rows at a time, and with those rows of the others.

    A whole batch of a language model's logits would not fit in memory as float64.
    """

    def of_piece(*tensors: torch.Tensor) -> torch.Tensor:
        pieces = [Rows(*tensors[2 * side : 2 * side + 2]) for side in range(len(sides))]
        return function(_softmax(pieces), *tensors[2 * len(sides) :])

    tensors = [*(tensor for side in sides for tensor in side), *others]
    return in_pieces(of_piece, tensors, sides[0].logits.shape[1], copies=len(sides))


def _softmax(sides: Sequence[Rows]) -> Softmax:
    """The sides share their operations."""
    weights = sides[0].largest.new_empty(len(sides), *sides[0].logits.shape)
    for shifted, (logits, largest) in zip(weights, sides, strict=True):
        if kernels_serve(logits):
            kernels.fill(shifted, difference, logits, largest)
        else:
            shifted.copy_(logits).sub_(largest[:, None])
    return Softmax(weights, sum_each_sample(weights.exp_().flatten(0, 1)).view(len(sides), -1), sides)
